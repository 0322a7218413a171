//! One job shared by several machines, or resumed by one.
