//! Hugging Face folders, and plain safetensors files.

mod adapter;
mod architectures;
mod config;
mod from_args;
mod optimizer;
mod publish;
mod read;
mod shards;
mod side_files;
mod sizes;
mod write;

pub use adapter::{extract as extract_adapter, is_adapter};
pub use read::{find, from_lone_safetensors, is_member, read, trainer_step};
pub use shards::is_head;
pub use side_files::SideFolders;
pub use write::{Output, model_folder, one_file, weights_folder, zero_to_fp32_folder};
