//! HTTP and SMTP servers that accept and discard everything. They stop when the scenario ends.

use std::net::SocketAddr;

use anyhow::Result;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::spawn_local,
};
use tokio_rustls::TlsAcceptor;

use super::{connection::Connection, receiver::OK_RESPONSE};

pub async fn start_http_server(tls: Option<TlsAcceptor>) -> Result<SocketAddr> {
    spawn_listener(async move |stream| {
        let mut connection = match &tls {
            Some(tls) => Connection::from_stream(tls.accept(stream).await?),
            None => Connection::from_stream(stream),
        };
        loop {
            connection.read_request().await?;
            connection.write_message(OK_RESPONSE).await?;
        }
    })
    .await
}

pub async fn start_smtp_server() -> Result<SocketAddr> {
    spawn_listener(async |stream| {
        let (mut stream, mut line, mut is_in_data) = (BufReader::new(stream), Vec::new(), false);
        stream.write_all(b"220 ready\r\n").await?;
        while stream.read_until(b'\n', &mut line).await? > 0 {
            let response: &[u8] = match (is_in_data, &line[..]) {
                (false, b"DATA\r\n") => b"354 go on\r\n",
                (false, b"QUIT\r\n") => b"221 bye\r\n",
                (false, _) | (true, b".\r\n") => b"250 ok\r\n",
                (true, _) => b"",
            };
            is_in_data = !response.starts_with(b"2");
            stream.write_all(response).await?;
            line.clear();
        }
        Ok(())
    })
    .await
}

async fn spawn_listener(
    handle_connection: impl AsyncFn(TcpStream) -> Result<()> + Clone + 'static,
) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    spawn_local(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).ok();
            let handle_connection = handle_connection.clone();
            spawn_local(async move { handle_connection(stream).await });
        }
    });
    Ok(address)
}
