use outlast::Embedded;
use outlast_sdk::client::{ClientBuilder, TryStreamExt};
use outlast_sdk::codec::{AesGcm, CodecServer};
use outlast_sdk::{ActivityContext, Client, Context, Error, Result, Retry, Signal, Update};
use tempfile::TempDir;

use super::support::{DAY, MOMENT, SECOND};

/// Each way into the store.
const WAYS: &str = "input memo signal update answer effect upsert local activity heartbeat failure detail \
                    child relayed next result scheduled";
const TELL: Signal<String> = Signal::named("tell");
const ASK: Update<String, String> = Update::named("ask");

fn secret(way: &str) -> String {
    format!("secret-{way}")
}

async fn reveal(_: ActivityContext, way: String) -> Result<String> {
    Ok(secret(&way))
}

async fn struggle(ctx: ActivityContext, _: String) -> Result<()> {
    ctx.heartbeat(&secret("heartbeat"))?;
    Err(Error::typed(secret("detail")).context(secret("failure")))
}

async fn listen(ctx: Context, _: String) -> Result<String> {
    ctx.signal(TELL).await
}

async fn flow(ctx: Context, input: String) -> Result<String> {
    if input == secret("next") {
        return Ok(secret("result"));
    }
    ctx.on_update(ASK, async |_| Ok(secret("answer")));
    ctx.signal(TELL).await?;
    ctx.side_effect(|| secret("effect"));
    ctx.set_memo("later", secret("upsert"));
    ctx.local_activity(reveal, "local".to_owned()).await?;
    let twice = Retry::attempts(2).delays(MOMENT, MOMENT);
    ctx.activity(struggle, secret("activity")).retry(twice).await.unwrap_err();
    let child = ctx.child(listen, secret("child")).start().await?;
    child.signal(TELL, secret("relayed")).await?;
    child.result().await?;
    ctx.continue_as_new(flow, secret("next")).await
}

/// The ways whose secrets can be read in the store's files.
async fn leaks(settings: ClientBuilder) -> Result<Vec<&'static str>> {
    let folder = TempDir::new()?;
    let queue =
        Embedded::open(folder.path().join("store.db")).await?.client_with(settings)?.task_queue("queue");
    let _worker = queue.worker().workflow(flow).workflow(listen).activity(reveal).activity(struggle).spawn();
    let handle = queue.start(flow, "id", secret("input")).memo("note", secret("memo")).await?;
    assert_eq!(handle.update(ASK, secret("update")).await?, secret("answer"));
    handle.signal(TELL, secret("signal")).await?;
    assert_eq!(handle.result().await?, secret("result"));
    let start = queue.start(listen, "scheduled", secret("scheduled"));
    queue.client().schedule("id").create(outlast_sdk::client::When::every(DAY), start).await?;

    // A list moves everything out of the commit log, which is compressed.
    queue.client().list("").try_next().await?;
    let mut stored = String::new();
    for file in std::fs::read_dir(folder.path())? {
        stored += &String::from_utf8_lossy(&std::fs::read(file?.path())?);
    }
    Ok(WAYS.split(' ').filter(|way| stored.contains(&secret(way))).collect())
}

#[tokio::test]
async fn no_way_into_the_store_goes_round_the_codec() -> Result<()> {
    assert_eq!(leaks(Client::builder()).await?.join(" "), WAYS);
    assert_eq!(leaks(Client::builder().codec(AesGcm::new("key", &[7; 32]))).await?.join(" "), "");
    Ok(())
}

#[tokio::test]
async fn a_codec_server_does_not_listen_beyond_loopback() -> Result<()> {
    let listener = tokio::net::TcpListener::bind("0.0.0.0:0").await?;
    let serving = CodecServer::new(AesGcm::new("key", &[7; 32])).serve(listener);
    let refusal = tokio::time::timeout(SECOND, serving).await?.unwrap_err();
    assert!(refusal.message().contains("loopback"), "{refusal}");
    Ok(())
}

#[tokio::test]
async fn a_query_that_the_worker_cannot_answer_is_encrypted_too() -> Result<()> {
    async fn broken(_: Context, (): ()) -> Result<()> {
        panic!("{}", secret("panic"))
    }
    let engine = Embedded::open(":memory:").await?;
    let sealed =
        engine.client_with(Client::builder().codec(AesGcm::new("key", &[7; 32])))?.task_queue("queue");
    let sound = sealed.worker().workflow_as(broken, async |_, ()| Ok(())).spawn();
    let handle = sealed.start(broken, "id", ()).await?;
    handle.result().await?;
    sound.shutdown().await?;

    let _worker = sealed.worker().workflow(broken).spawn();
    let query = outlast_sdk::Query::<(), ()>::named("any");
    let refusal = engine.client().workflow(broken, "id").query(query, ()).await.unwrap_err();
    assert!(refusal.message().contains("Encoded failure"), "{refusal}");
    Ok(())
}
