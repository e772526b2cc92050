//! One message in, and one out. A general gRPC library would copy each twice, and cost a tenth of the server's CPU.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::stream;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::StreamBody;
use hyper::body::Frame;
use tonic::Status;
use tonic::body::Body;
use zlib_rs::{InflateConfig, ReturnCode};

/// A message's flag and length.
const PREFIX_BYTES: usize = 5;
const UNCOMPRESSED: u8 = 0;
/// The largest window. Adding 16 is how zlib asks for gzip's header and trailer.
const GZIP: InflateConfig = InflateConfig { window_bits: 15 + 16 };
/// A smaller answer is copied behind its prefix, which costs less than a second frame.
const SEPARATE_FROM_BYTES: usize = 16 << 10;

/// The request's message, if that is whole and can be had at no cost.
pub fn uncompressed_message(body: &Bytes) -> Option<Bytes> {
    let (&[UNCOMPRESSED, length @ ..], rest) = body.split_first_chunk::<PREFIX_BYTES>()? else { return None };
    Some(body.slice_ref(rest.get(..u32::from_be_bytes(length) as usize)?))
}

pub fn message(request: &Request<Bytes>, bytes_max: usize) -> Result<Bytes, Status> {
    // SDKs stop retrying only on these very words.
    let too_large = |what| {
        Status::resource_exhausted(format!("grpc: received {what} larger than max ({bytes_max} bytes)"))
    };
    let cut_short = || Status::internal("the request's message is cut short");
    let body = request.body();
    let (&[flag, length @ ..], rest) = body.split_first_chunk::<PREFIX_BYTES>().ok_or_else(cut_short)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > bytes_max {
        return Err(too_large("message"));
    }
    let message = rest.get(..length).ok_or_else(cut_short)?;
    if flag == UNCOMPRESSED {
        return Ok(body.slice_ref(message));
    }
    if request.headers().get("grpc-encoding").is_none_or(|encoding| encoding != "gzip") {
        let mut refusal = Status::unimplemented("a request can be compressed with gzip only");
        refusal.metadata_mut().insert("grpc-accept-encoding", "gzip,identity".parse().expect("it is ASCII"));
        return Err(refusal);
    }
    // A gzip stream ends with its unpacked length, so it can be unpacked in place. A false length fails the unpacking.
    let unpacked_length = u32::from_le_bytes(*message.last_chunk().ok_or_else(cut_short)?) as usize;
    if unpacked_length > bytes_max {
        return Err(too_large("message after decompression"));
    }
    let mut unpacked = vec![0; unpacked_length];
    match zlib_rs::decompress_slice(&mut unpacked, message, GZIP) {
        (filled, ReturnCode::Ok) if filled.len() == unpacked_length => Ok(unpacked.into()),
        _ => Err(Status::internal("the request cannot be unpacked: it is not valid gzip")),
    }
}

/// The bytes that are to be sent pass through `hold`.
pub fn response<E>(
    message: Bytes,
    hold: impl FnOnce(Bytes) -> Result<Bytes, E>,
) -> Result<Response<Body>, E> {
    let mut prefix = [UNCOMPRESSED; PREFIX_BYTES];
    prefix[1..].copy_from_slice(&(message.len() as u32).to_be_bytes());
    let (prefix, rest) = if message.len() < SEPARATE_FROM_BYTES {
        (None, [&prefix, &message[..]].concat().into())
    } else {
        (Some(Bytes::copy_from_slice(&prefix)), message)
    };
    let mut trailers = HeaderMap::new();
    trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
    let frames = prefix.into_iter().chain([hold(rest)?]).map(Frame::data).chain([Frame::trailers(trailers)]);
    let mut response =
        Response::new(Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>)))));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    Ok(response)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tonic::Code;

    use super::*;

    #[track_caller]
    fn check(encoding: &str, body: &[&[u8]], expected: Result<&[u8], Code>) {
        let request =
            Request::builder().header("grpc-encoding", encoding).body(body.concat().into()).unwrap();
        assert_eq!(message(&request, 30).as_deref().map_err(Status::code), expected);
    }

    fn zipped(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        let packed = encoder.finish().unwrap();
        [&[1, 0, 0, 0, packed.len() as u8], &packed[..]].concat()
    }

    #[test]
    fn a_message_is_whole_and_within_the_limit_or_is_refused() {
        check("identity", &[&[0; 5]], Ok(b""));
        check("gzip", &[&[0, 0, 0, 0, 2], b"ok"], Ok(b"ok"));
        check("gzip", &[&zipped(&[7; 30])], Ok(&[7; 30]));
        check("gzip", &[&zipped(&[7; 31])], Err(Code::ResourceExhausted));
        check("identity", &[&[0, 0, 0, 0, 31]], Err(Code::ResourceExhausted));
        check("identity", &[], Err(Code::Internal));
        check("identity", &[&[0, 0, 0, 0, 3], b"ok"], Err(Code::Internal));
        check("gzip", &[&[1, 0, 0, 0, 2], b"ok"], Err(Code::Internal));
        check("gzip", &[&zipped(b"")], Ok(b""));
        for claimed_length in [0, 19, 21] {
            let packed = zipped(&[7; 20]);
            check("gzip", &[&packed[..packed.len() - 4], &[claimed_length, 0, 0, 0]], Err(Code::Internal));
        }
        check("zstd", &[&zipped(b"ok")], Err(Code::Unimplemented));
    }
}
