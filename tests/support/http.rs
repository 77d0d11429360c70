//! HTTP requests as `admin`, in the version whose replies end with their connection.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use base64::Engine;

use super::server::{PASSWORD, PATIENCE, Server};

impl Server {
    pub fn begin_request(&self, method: &str, path: &str, body: &str) -> BufReader<TcpStream> {
        let mut socket = TcpStream::connect(&self.http).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let login = base64::engine::general_purpose::STANDARD.encode(format!("admin:{PASSWORD}"));
        let head = format!("Authorization: Basic {login}\r\nContent-Length: {}", body.len());
        socket
            .write_all(format!("{method} {path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes())
            .unwrap();
        BufReader::new(socket)
    }

    /// The status and the body.
    pub fn request(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        let mut reply = String::new();
        self.begin_request(method, path, body).read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
    }
}
