//! `kubelet-call prepare|unprepare NAME=UID...` makes one call for each claim, concurrently, and
//! prints the results as JSON.

use anyhow::Context;
use futures::future::join_all;
use kerf_proto::dra::Claim;
use kerf_tests::kubelet::Kubelet;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let is_prepare = arguments
        .next()
        .context("expected `prepare` or `unprepare`")?
        == "prepare";
    let kubelet = Kubelet::connect().await?;
    let call_driver = async |claim: String| {
        let (name, uid) = claim
            .split_once('=')
            .context("expected a claim as NAME=UID")?;
        let claim = Claim {
            namespace: "default".into(),
            name: name.into(),
            uid: uid.into(),
        };
        if is_prepare {
            kubelet.prepare(&claim).await
        } else {
            kubelet.unprepare(&claim).await.map(|()| Vec::new())
        }
    };
    let results = join_all(arguments.map(call_driver)).await;
    let results: Vec<_> = results
        .into_iter()
        .map(|result| result.map_err(|error| format!("{error:#}")))
        .collect();
    println!("{}", serde_json::to_string(&results)?);
    Ok(())
}
