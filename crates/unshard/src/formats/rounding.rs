//! Whether masters round to the stored weights.
