//! What does a 4:1 oversubscribed fabric cost an all-to-all, and a Llama 3 8B step?

use ringcast::{Cluster, Op, Training};

fn main() -> ringcast::Result<()> {
    let llama = Training::preset("llama3-8b")?.set("strategy", "hsdp")?.set("gpus", "512")?;
    for ratio in ["1:1", "4:1"] {
        let cluster = Cluster::preset("superpod-h100")?.set("oversubscription", ratio)?;
        let exchange = cluster.collective(Op::AllToAll, "1GiB".parse()?, cluster.gpus(), None)?;
        let step = cluster.step(&llama)?;
        println!(
            "{ratio}: all-to-all {} (limited by {}), step {}",
            exchange.time, exchange.bottleneck, step.time
        );
    }
    Ok(())
}
