use std::process::ExitCode;

fn main() -> ExitCode {
    match kerf_cdi_hook::run(std::env::args(), std::io::stdin().lock()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The runtime copies standard error into the container's status.
            eprintln!("kerf-cdi-hook: {error:#}");
            ExitCode::FAILURE
        }
    }
}
