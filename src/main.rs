//! The `ringcast` command.

fn main() -> std::process::ExitCode {
    ringcast::cli_main()
}
