//! A TCP proxy from a fixed address stored in a fixture to a mock on an ephemeral port.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

/// Forwards each connection of `listener` to `upstream_address` until the handle is dropped.
pub fn forward_connections(listener: TcpListener, upstream_address: &str) -> AbortOnDropHandle<()> {
    let upstream_address = upstream_address.to_owned();
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut client, _)) = listener.accept().await {
            let mut upstream = TcpStream::connect(&upstream_address).await.unwrap();
            connections.spawn(async move { copy_bidirectional(&mut client, &mut upstream).await });
        }
    }))
}
