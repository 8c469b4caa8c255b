//! What ends a command that would run for ever.

use std::os::fd::AsFd;

use frazil_connector_api::{Context, Result};
use tokio::io::Interest;
use tokio::net::unix::pipe::Sender;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::note;

/// The first signal asks for an orderly end, and logs `stopping`. A second ends the process at once, with `stopped`.
pub(super) fn stop_on_signal(stopping: &'static str, stopped: &'static str) -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for signals")?;
    let cancel = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            if cancel.is_cancelled() {
                note(&format!("error: {stopped}"));
                std::process::exit(1);
            }
            tracing::info!("{stopping}");
            cancel.cancel();
        }
    });
    Ok(stop)
}

/// Ends when standard output is a pipe that nobody reads any more.
pub(super) async fn output_closed() {
    let watched = std::io::stdout().as_fd().try_clone_to_owned().and_then(Sender::from_owned_fd_unchecked);
    match watched {
        Ok(out) if out.ready(Interest::ERROR).await.is_ok() => {}
        _ => std::future::pending().await,
    }
}
