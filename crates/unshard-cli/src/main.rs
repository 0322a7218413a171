//! The `unshard` command.

fn main() -> std::process::ExitCode {
    unshard_cli::run(std::env::args_os().collect()).into()
}
