//! Lets the extension link on macOS, where Python's symbols are otherwise expected at build time.

fn main() {
    pyo3_build_config::add_extension_module_link_args();
}
