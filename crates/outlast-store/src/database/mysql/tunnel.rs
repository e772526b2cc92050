//! TLS on the driver's behalf, for certificates that `mysql` takes and the driver does not.
//!
//! The driver cannot be given a verifier or a stream. So it connects to a private socket, and its packets
//! go on from there. The request for TLS is one packet more in the login, so until the login ends, the
//! server's count of packets is one ahead of the driver's.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use mysql_async::{Conn, IoError, Opts, OptsBuilder, SslOpts};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use super::explain;
use crate::Result;
use crate::error::failed;

/// The request for TLS is the start of the login's first packet, which has no user or password yet.
const TLS_REQUEST_BYTES: usize = 32;
/// `CLIENT_SSL`, in the second byte of the capabilities.
const WANTS_TLS: u8 = 0x08;
const OK: u8 = 0x00;
const ERROR: u8 = 0xff;
/// The one packet of a login that the client does not answer.
const FAST_LOGIN_SUCCEEDED: [u8; 2] = [0x01, 0x03];

/// Whether it was the driver's TLS that failed.
pub fn may_help(error: &IoError) -> bool {
    match error {
        IoError::Tls(_) => true,
        IoError::Io(error) => error.kind() == io::ErrorKind::InvalidData,
    }
}

/// The tunnel lasts as long as the set of tasks.
pub async fn connect(options: Opts, tls: ClientConfig) -> Result<(Conn, JoinSet<()>)> {
    let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
    let folder = folder.map_err(|error| failed(format!("cannot make a socket in TMPDIR: {error}")))?;
    let path = folder.path().join("mysql");
    let listener = UnixListener::bind(&path).map_err(failed)?;
    let host = options.ip_or_hostname().trim_matches(['[', ']']).to_owned();
    let (port, name) = (options.tcp_port(), ServerName::try_from(host.clone()).map_err(failed)?);

    let mut tasks = JoinSet::new();
    let relay = async {
        let mut server = TcpStream::connect((host, port)).await?;
        server.set_nodelay(true)?;
        let (mut driver, _) = listener.accept().await?;
        Packet::read(&mut server).await?.write(&mut driver, 0).await?;
        let mut login = Packet::read(&mut driver).await?;
        let request = login.body.get_mut(..TLS_REQUEST_BYTES).ok_or(io::ErrorKind::InvalidData)?;
        request[1] |= WANTS_TLS;
        Packet { number: login.number, body: request.to_vec() }.write(&mut server, 0).await?;
        let mut server = TlsConnector::from(Arc::new(tls)).connect(name, server).await?;
        login.write(&mut server, 1).await?;
        loop {
            let answer = Packet::read(&mut server).await?;
            answer.write(&mut driver, -1).await?;
            if matches!(answer.body.first(), Some(&(OK | ERROR))) {
                break;
            } else if answer.body != FAST_LOGIN_SUCCEEDED {
                Packet::read(&mut driver).await?.write(&mut server, 1).await?;
            }
        }
        tasks.spawn(async move { _ = tokio::io::copy_bidirectional(&mut driver, &mut server).await });
        io::Result::Ok(())
    };
    let options =
        OptsBuilder::from_opts(options).ssl_opts(None::<SslOpts>).socket(Some(path.display().to_string()));
    let relay = async { relay.await.map_err(failed) };
    let ((), connection) = tokio::try_join!(relay, async { Conn::new(options).await.map_err(explain) })?;
    Ok((connection, tasks))
}

struct Packet {
    number: u8,
    body: Vec<u8>,
}

impl Packet {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let header = from.read_u32_le().await?;
        let mut body = vec![0; header as usize & 0xff_ffff];
        from.read_exact(&mut body).await?;
        Ok(Self { number: (header >> 24) as u8, body })
    }

    async fn write(&self, to: &mut (impl AsyncWrite + Unpin), renumber_by: i8) -> io::Result<()> {
        let header = u32::from(self.number.wrapping_add_signed(renumber_by)) << 24 | self.body.len() as u32;
        to.write_all(&[&header.to_le_bytes()[..], &self.body].concat()).await?;
        to.flush().await
    }
}
