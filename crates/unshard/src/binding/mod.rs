//! What the Python extension needs of the internals. Nothing here is covered by the compatibility promise.
