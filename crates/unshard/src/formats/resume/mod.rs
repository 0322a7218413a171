//! What the resumable targets share.
