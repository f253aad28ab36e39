use std::{fs, net::TcpListener, process::Command};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::{Process, Store, SystemUnderTest};
use crate::{Options, traffic::EventFlow};

impl SystemUnderTest {
    /// Starts nginx as a keep-alive reverse proxy to the receiver of `flow`, with no logging or
    /// storage.
    pub async fn start_nginx(options: &Options, flow: &EventFlow) -> Result<Self> {
        let directory = tempfile::tempdir_in(&options.scratch)?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let receiver_address = flow.receiver.addresses()[0];
        let connection_count = options.connections;
        let config = format!(
            "daemon off;
             pid nginx.pid;
             error_log stderr;
             worker_processes auto;
             events {{ worker_connections 4096; }}
             http {{
               access_log off;
               client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
               uwsgi_temp_path temp; scgi_temp_path temp;
               client_body_buffer_size 1m;
               keepalive_requests 1000000000;
               upstream receiver {{
                 server {receiver_address};
                 keepalive {connection_count};
                 keepalive_requests 1000000000;
               }}
               server {{
                 listen {address};
                 location / {{
                   proxy_pass http://receiver;
                   proxy_http_version 1.1;
                   proxy_set_header Connection '';
                 }}
               }}
             }}"
        );
        fs::write(directory.path().join("nginx.conf"), config)?;
        let mut command = Command::new(&options.nginx);
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory.path());
        // On SIGTERM, the master process also stops its workers.
        let mut process = Process::start(&mut command, directory.path().join("log"), Signal::TERM)?;
        // nginx writes the pid file after it has bound the port.
        let pid_path = directory.path().join("nginx.pid");
        process
            .wait_until_ready(async |_| pid_path.exists().then_some(()))
            .await
            .context("cannot start nginx")?;
        Ok(Self {
            processes: vec![process],
            intake_addresses: vec![address],
            store: Store::None,
            directory,
        })
    }
}
