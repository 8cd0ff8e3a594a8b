//! Lets tonic answer the kubelet's plugin manager.
//!
//! That client sends the socket's percent-encoded path as `:authority`, and h2 resets any stream
//! whose authority is not a host name, before a service or layer sees it. So this sits between the
//! socket and tonic, and rewrites that one header. HPACK is stateful, so every header block is
//! decoded and encoded again. All other frames pass through.

use std::io::{self, ErrorKind};

use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tracing::debug;

const PREFACE_BYTES: usize = 24;
/// HTTP/2's default maximum frame size, which tonic keeps. It also limits the header list.
const MAX_BYTES: usize = 16_384;
const HPACK_TABLE_BYTES: usize = 4096;

const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// Returns the connection for tonic to serve in place of `client`.
pub fn adapt_connection(client: impl AsyncRead + AsyncWrite + Send + 'static) -> DuplexStream {
    let (server, adapter) = tokio::io::duplex(MAX_BYTES);
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = tokio::io::split(client);
        let (mut from_server, mut to_server) = tokio::io::split(adapter);
        let result = tokio::select! {
            result = rewrite_authority(&mut from_client, &mut to_server) => result,
            result = tokio::io::copy(&mut from_server, &mut to_client) => result.map(drop),
        };
        debug!(?result, "a registration connection closed");
    });
    server
}

async fn rewrite_authority(
    client: &mut (impl AsyncRead + Unpin),
    server: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut preface = [0; PREFACE_BYTES];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    let mut decoder = Decoder::new();
    let mut encoder = Encoder::new();
    decoder.set_max_allowed_table_size(HPACK_TABLE_BYTES);
    loop {
        let mut frame = Frame::read(client).await?;
        if frame.kind == HEADERS {
            let headers = decode_headers(&mut decoder, &frame.read_header_block(client).await?)?;
            frame.payload = encoder.encode(headers.iter().map(|(name, value)| match &name[..] {
                b":authority" => (&name[..], &b"localhost"[..]),
                _ => (&name[..], &value[..]),
            }));
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        server.write_all(&frame.to_bytes()).await?;
    }
}

fn decode_headers(decoder: &mut Decoder, block: &[u8]) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    // One byte of a block can reference a long header, so the size is computed as HPACK defines it.
    let mut headers = Vec::new();
    let mut size = 0;
    let decoded = decoder.decode_with_cb(block, |name, value| {
        size += name.len() + value.len() + 32;
        if size <= MAX_BYTES {
            headers.push((name.into_owned(), value.into_owned()));
        }
    });
    ensure_valid(
        decoded.is_ok() && size <= MAX_BYTES,
        "unreadable or oversized headers",
    )?;
    Ok(headers)
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let length_and_kind = from.read_u32().await?;
        let length = length_and_kind as usize >> 8;
        ensure_valid(length <= MAX_BYTES, "oversized frame")?;
        let flags = from.read_u8().await?;
        let stream = from.read_u32().await?;
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        Ok(Self {
            kind: length_and_kind as u8,
            flags,
            stream,
            payload,
        })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let length_and_kind = (self.payload.len() as u32) << 8 | u32::from(self.kind);
        [
            &length_and_kind.to_be_bytes()[..],
            &[self.flags],
            &self.stream.to_be_bytes(),
            &self.payload,
        ]
        .concat()
    }

    /// Returns the complete header block: this frame's fragment without padding or priority, and
    /// the CONTINUATION frames that follow.
    async fn read_header_block(&self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
        let padded = self.flags & PADDED != 0;
        let start = usize::from(padded) + if self.flags & PRIORITY != 0 { 5 } else { 0 };
        let padding = self
            .payload
            .first()
            .filter(|_| padded)
            .map_or(0, |length| usize::from(*length));
        ensure_valid(start + padding <= self.payload.len(), "truncated headers")?;
        let mut block = self.payload[start..self.payload.len() - padding].to_vec();
        let mut flags = self.flags;
        while flags & END_HEADERS == 0 {
            let next = Self::read(from).await?;
            ensure_valid(
                next.kind == CONTINUATION && next.stream == self.stream,
                "interrupted headers",
            )?;
            block.extend(next.payload);
            ensure_valid(block.len() <= MAX_BYTES, "oversized headers")?;
            flags = next.flags;
        }
        Ok(block)
    }
}

fn ensure_valid(condition: bool, message: &'static str) -> io::Result<()> {
    condition.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, message))
}

#[cfg(test)]
mod tests;
