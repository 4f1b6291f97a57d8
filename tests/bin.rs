//! The `bulkhead` command again, since Cargo gives a test only its own package's binaries.

fn main() -> std::process::ExitCode {
    bulkhead::cli::main()
}
