//! Folders of the transformers Trainer.
