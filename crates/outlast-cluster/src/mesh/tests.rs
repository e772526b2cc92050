//! Both ends of a connection, on a pipe in memory and a clock that skips.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use outlast_core::Result;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::callee;
use super::caller::Connection;
use crate::TransportError::{self, NotSent, Unanswered};
use crate::schema::frame::Content;
use crate::schema::{Chunk, Frame};
use crate::{Call, Cluster, Request};

const PIPE_BYTES: usize = 64 << 10;
const LARGE_BYTES: usize = 4 << 20;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Message)]
struct Echo {
    #[prost(bytes = "bytes", tag = "1")]
    payload: Bytes,
    #[prost(uint32, tag = "2")]
    after_s: u32,
    #[prost(bool, tag = "3")]
    panics: bool,
}

#[derive(Default)]
struct Echoes {
    begun: AtomicUsize,
    running: TaskTracker,
}

impl Request for Echo {
    const METHOD: &str = "Echo";
    type Service = Echoes;
    type Reply = Bytes;

    async fn serve(&self, echoes: &Arc<Echoes>) -> Result<Bytes> {
        echoes.begun.fetch_add(1, Ordering::Relaxed);
        assert!(!self.panics, "as asked");
        if self.after_s > 0 {
            echoes.running.track_future(sleep(SECOND * self.after_s)).await;
        }
        Ok(self.payload.clone())
    }
}

fn after(after_s: u32) -> Echo {
    Echo { after_s, ..Echo::default() }
}

fn of_size(bytes: usize) -> Echo {
    Echo { payload: (0..bytes).map(|place| (place % 251 + bytes) as u8).collect(), ..Echo::default() }
}

struct Callee {
    echoes: Arc<Echoes>,
    stop: CancellationToken,
    task: JoinHandle<std::io::Result<()>>,
}

fn callee(socket: DuplexStream) -> Callee {
    let (cluster, echoes, stop) = (Cluster::alone(), Arc::default(), CancellationToken::new());
    cluster.register::<Echo>(&echoes);
    Callee { task: tokio::spawn(callee::serve(cluster, socket, stop.clone())), echoes, stop }
}

fn caller(socket: DuplexStream) -> Connection {
    Connection::open("there", async { Ok(socket) })
}

fn connect() -> (Connection, Callee) {
    let (near, far) = duplex(PIPE_BYTES);
    (caller(near), callee(far))
}

/// Checks that the answer, if there is one, is the request's own payload.
async fn ask(connection: &Connection, echo: Echo) -> Result<(), TransportError> {
    let call = Call { method: Echo::METHOD.into(), body: echo.encode_to_vec().into(), ..Call::default() };
    let answer = connection.call(call).await?;
    assert_eq!(answer.error, None);
    assert!(Bytes::decode(answer.body).unwrap() == echo.payload);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn calls_of_any_size_each_get_their_own_answer() {
    let (connection, _callee) = connect();
    let around_one_chunk = (32 << 10) - 8..(32 << 10) + 2;
    let sizes = [0, 1, LARGE_BYTES, 100_000, 7].into_iter().chain(around_one_chunk);
    for outcome in join_all(sizes.map(|bytes| ask(&connection, of_size(bytes)))).await {
        outcome.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_call_overtakes_a_large_one() {
    let (connection, callee) = connect();
    let small = async {
        ask(&connection, of_size(10)).await.unwrap();
        assert_eq!(callee.echoes.begun.load(Ordering::Relaxed), 1);
    };
    tokio::join!(biased; ask(&connection, of_size(LARGE_BYTES)), small).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_given_up_is_dropped_by_the_callee() {
    let (connection, callee) = connect();
    timeout(SECOND, ask(&connection, after(3600))).await.unwrap_err();
    assert_eq!(callee.echoes.running.len(), 1);
    ask(&connection, after(1)).await.unwrap();
    assert_eq!(callee.echoes.running.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_given_up_halfway_is_never_served() {
    let (near, far) = duplex(PIPE_BYTES);
    let connection = caller(near);
    timeout(SECOND, ask(&connection, of_size(LARGE_BYTES))).await.unwrap_err();
    let callee = callee(far);
    ask(&connection, after(1)).await.unwrap();
    assert_eq!(callee.echoes.begun.load(Ordering::Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_may_take_longer_than_a_peer_may_be_silent() {
    let (connection, _callee) = connect();
    ask(&connection, after(3600)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_callee_leaves_unanswered_only_what_was_written() {
    let (near, _paused) = duplex(PIPE_BYTES);
    let (connection, began_at) = (caller(near), Instant::now());
    let outcomes = tokio::join!(ask(&connection, of_size(10)), ask(&connection, of_size(LARGE_BYTES)));
    assert!(matches!(outcomes, (Err(Unanswered(_)), Err(NotSent(_)))), "{outcomes:?}");
    assert_eq!(began_at.elapsed(), 12 * SECOND);
    assert!(!connection.is_open());
    assert!(matches!(ask(&connection, after(0)).await, Err(NotSent(_))));
}

#[tokio::test(start_paused = true)]
async fn a_callee_drops_the_calls_of_a_silent_caller() {
    let ((near, mut near_link), (mut far_link, far)) = (duplex(PIPE_BYTES), duplex(PIPE_BYTES));
    let (connection, callee) = (caller(near), callee(far));
    let link = timeout(SECOND, tokio::io::copy_bidirectional(&mut near_link, &mut far_link));
    let (outcome, _) = tokio::join!(ask(&connection, after(3600)), link);
    assert!(matches!(outcome, Err(Unanswered(_))));
    callee.task.await.unwrap().unwrap_err();
    sleep(SECOND).await;
    assert_eq!((callee.echoes.begun.load(Ordering::Relaxed), callee.echoes.running.len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_call_to_a_callee_that_dies_is_unanswered() {
    let (connection, callee) = connect();
    let kill = async {
        sleep(SECOND).await;
        callee.task.abort();
    };
    assert!(matches!(tokio::join!(ask(&connection, after(5)), kill).0, Err(Unanswered(_))));
}

#[tokio::test(start_paused = true)]
async fn a_call_is_not_sent_if_dialling_fails() {
    let connection = Connection::open("there", async { Err::<DuplexStream, _>(std::io::Error::other("no")) });
    let outcome = ask(&connection, after(0)).await;
    assert!(matches!(&outcome, Err(NotSent(why)) if why == "cannot connect to there: no"), "{outcome:?}");
}

#[tokio::test(start_paused = true)]
async fn a_callee_that_stops_finishes_its_calls_and_refuses_others() {
    let (connection, callee) = connect();
    let late = async {
        sleep(SECOND).await;
        callee.stop.cancel();
        timeout(SECOND, ask(&connection, after(0))).await.unwrap()
    };
    let outcomes = tokio::join!(ask(&connection, Echo { after_s: 5, ..of_size(LARGE_BYTES) }), late);
    assert!(matches!(outcomes, (Ok(()), Err(NotSent(_)))), "{outcomes:?}");
    callee.task.await.unwrap().unwrap();
    assert_eq!(callee.echoes.begun.load(Ordering::Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_crosses_the_goodbye_is_not_sent() {
    let (near, far) = duplex(PIPE_BYTES);
    let connection = caller(near);
    let stop_at_once = async {
        sleep(SECOND).await;
        let callee = callee(far);
        callee.stop.cancel();
        callee
    };
    let (outcome, callee) = tokio::join!(ask(&connection, after(0)), stop_at_once);
    assert!(matches!(&outcome, Err(NotSent(why)) if why.ends_with("it has stopped")), "{outcome:?}");
    assert_eq!(callee.echoes.begun.load(Ordering::Relaxed), 0);
}

#[tokio::test(start_paused = true)]
async fn a_panic_fails_its_own_call_alone() {
    let (connection, _callee) = connect();
    let outcomes =
        tokio::join!(ask(&connection, after(1)), ask(&connection, Echo { panics: true, ..after(0) }));
    assert!(matches!(outcomes, (Ok(()), Err(Unanswered(_)))), "{outcomes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_callee_hangs_up_on_what_it_cannot_take() {
    let endless = Chunk { bytes: Bytes::new(), bytes_left: u64::MAX };
    let endless = Frame { call_id: 1, content: Some(Content::Chunk(endless)) }.encode_to_vec();
    let garbage = vec![0xff; 3];
    for (length, frame) in [(endless.len() as u32, endless), (3, garbage), (u32::MAX, Vec::new())] {
        let (mut near, far) = duplex(PIPE_BYTES);
        let callee = callee(far);
        near.write_u32(length).await.unwrap();
        near.write_all(&frame).await.unwrap();
        timeout(SECOND, near.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
        callee.task.await.unwrap().unwrap_err();
    }
}
