use kerf_fixtures::fuzz;
use kerf_proto::registration::{PluginInfo, registration_server::RegistrationServer};
use prost::Message;

use super::*;
use crate::kubelet::registration::RegistrationService;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0x0;
const RST_STREAM: u8 = 0x3;
const SETTINGS: u8 = 0x4;

/// Sends the frames that grpc-go sends when it dials a bare socket path.
struct Kubelet {
    socket: DuplexStream,
    encoder: Encoder<'static>,
}

impl Kubelet {
    async fn connect(through: fn(DuplexStream) -> DuplexStream) -> Self {
        let (socket, accepted) = tokio::io::duplex(1 << 20);
        let service = RegistrationService::new("gpu.kerf.dev".parse().unwrap(), "/dra.sock".into());
        let incoming = futures::stream::once(std::future::ready(io::Result::Ok(through(accepted))));
        let incoming = futures::StreamExt::chain(incoming, futures::stream::pending());
        tokio::spawn(
            tonic::transport::Server::builder()
                .serve_with_incoming(RegistrationServer::new(service), incoming),
        );
        let mut kubelet = Self {
            socket,
            encoder: Encoder::new(),
        };
        kubelet.socket.write_all(PREFACE).await.unwrap();
        kubelet.send(SETTINGS, 0, 0, &[]).await;
        kubelet
    }

    async fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.socket
            .write_all(
                &Frame {
                    kind,
                    flags,
                    stream,
                    payload: payload.into(),
                }
                .to_bytes(),
            )
            .await
            .unwrap();
    }

    fn get_info_headers(&mut self) -> Vec<u8> {
        let headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", "/pluginregistration.Registration/GetInfo"),
            (
                ":authority",
                "%2Fvar%2Flib%2Fkubelet%2Fplugins_registry%2Fgpu.kerf.dev-reg.sock",
            ),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ];
        self.encoder
            .encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())))
    }

    /// The driver's name, or `None` if the stream was reset.
    async fn finish_call(&mut self, stream: u32) -> Option<String> {
        self.send(DATA, END_STREAM, stream, &[0; 5]).await;
        loop {
            let frame = Frame::read(&mut self.socket).await.unwrap();
            match frame.kind {
                DATA if frame.stream == stream => {
                    return Some(PluginInfo::decode(&frame.payload[5..]).unwrap().name);
                }
                RST_STREAM => return None,
                _ => {}
            }
        }
    }

    async fn get_info(&mut self, stream: u32) -> Option<String> {
        let headers = self.get_info_headers();
        self.send(HEADERS, END_HEADERS, stream, &headers).await;
        self.finish_call(stream).await
    }
}

/// If this test fails, h2 accepts the header and the adapter can be removed.
#[tokio::test]
async fn unadapted_tonic_rejects_the_kubelet() {
    assert_eq!(
        Kubelet::connect(|plain| plain).await.get_info(1).await,
        None
    );
}

#[tokio::test]
async fn later_calls_may_refer_to_the_headers_of_earlier_ones() {
    let mut kubelet = Kubelet::connect(adapt_connection).await;
    for stream in [1, 3, 5] {
        assert_eq!(kubelet.get_info(stream).await.unwrap(), "gpu.kerf.dev");
    }
}

#[tokio::test]
async fn headers_may_be_padded_prioritized_and_continued() {
    let mut kubelet = Kubelet::connect(adapt_connection).await;
    let headers = kubelet.get_info_headers();
    let (first, rest) = headers.split_at(20);
    kubelet
        .send(
            HEADERS,
            PADDED | PRIORITY,
            1,
            &[&[3, 0, 0, 0, 0, 15], first, &[0; 3]].concat(),
        )
        .await;
    kubelet.send(CONTINUATION, END_HEADERS, 1, rest).await;
    assert_eq!(kubelet.finish_call(1).await.unwrap(), "gpu.kerf.dev");
}

struct RewriteResult {
    error_kind: ErrorKind,
    output: Vec<u8>,
}

fn rewrite_frames(frames: &[Frame]) -> RewriteResult {
    let input: Vec<_> = PREFACE
        .iter()
        .copied()
        .chain(frames.iter().flat_map(Frame::to_bytes))
        .collect();
    let mut output = Vec::new();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let error_kind = runtime
        .block_on(rewrite_authority(&mut &input[..], &mut output))
        .unwrap_err()
        .kind();
    RewriteResult { error_kind, output }
}

#[test]
fn a_small_block_cannot_expand_without_bound() {
    let mut payload = Encoder::new().encode([(&b"big"[..], &[b'x'; 4000][..])]);
    payload.extend([0x80 | 62; 10_000]);
    let RewriteResult { error_kind, output } = rewrite_frames(&[Frame {
        kind: HEADERS,
        flags: END_HEADERS,
        stream: 1,
        payload,
    }]);
    assert_eq!((error_kind, &output[..]), (ErrorKind::InvalidData, PREFACE));
}

#[test]
fn fuzzed_frames_only_close_the_connection() {
    let headers = [
        (":method", "POST"),
        (":authority", "%2Fvar%2Flib%2Freg.sock"),
        ("content-type", "application/grpc"),
    ];
    let mut encoder = Encoder::new();
    let [first, again] = [(); 2]
        .map(|()| encoder.encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes()))));
    let valid = [
        (
            HEADERS,
            PADDED | PRIORITY,
            [&[3, 0, 0, 0, 0, 15], &first[..20], &[0; 3]].concat(),
        ),
        (CONTINUATION, END_HEADERS, first[20..].to_vec()),
        (0, END_STREAM, vec![0; 5]),
        (HEADERS, END_HEADERS, again),
    ];
    fuzz::cases(|random| {
        let mut frames = valid.clone().map(|(kind, flags, payload)| Frame {
            kind,
            flags,
            stream: 1,
            payload,
        });
        let frame = &mut frames[random.usize(..valid.len())];
        match random.u8(..6) {
            0 => frame.kind = random.u8(..10),
            1 => frame.flags = random.u8(..),
            _ => frame.payload = fuzz::bytes(random, &frame.payload),
        }
        let RewriteResult { error_kind, output } = rewrite_frames(&frames);
        assert!(
            matches!(
                error_kind,
                ErrorKind::InvalidData | ErrorKind::UnexpectedEof
            ) && output.len() < 5 * MAX_BYTES
        );
    });
}
