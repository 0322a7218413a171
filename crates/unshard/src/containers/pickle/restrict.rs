//! Which globals a pickle that we write may name.
