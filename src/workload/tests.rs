//! Whole steps against closed forms, PyTorch's own figures, and the timeline run literally.

use std::sync::Arc;

use super::*;
use crate::catalog::Constants;
use crate::collective::Op;
use crate::cost::{Engine, Settings};
use crate::source::Source;
use crate::topology::{Spec, Topology, presets};
use crate::units::{Bytes, Time};

fn cluster(extra: &str) -> Engine {
    let text = format!(
        "[node]\ngpu = 'h200'\ngpus = 8\nnics = 8\nnic_bandwidth = '400Gb/s'\n\
         [fabric]\nkind = 'fat-tree'\ntechnology = 'infiniband'\nnodes = 8\n{extra}"
    );
    Engine::new(Arc::new(Topology::parse(&Source::new("cluster.toml", &text)).unwrap()), Settings::default())
}

/// A step from options written as in a scenario, with commas between them.
fn try_step(engine: &Engine, options: &str) -> crate::Result<Step> {
    let options: TrainOptions = toml::from_str(&options.replace(", ", "\n")).unwrap();
    Step::new(&Arc::new(options.load_model(|_| unreachable!())?), &options, engine)
}

fn estimate(options: &str) -> StepEstimate {
    try_step(&cluster(""), options).unwrap().estimate(Constants::catalog())
}

fn sizes(estimate: &StepEstimate, op: Op) -> Vec<u64> {
    estimate.calls.iter().filter(|call| call.op == op).map(|call| call.bytes.0).collect()
}

fn term(estimate: &StepEstimate, cost: Cost) -> Time {
    estimate.terms.iter().filter(|term| term.0 == cost).map(|term| term.1).sum()
}

fn part(estimate: &StepEstimate, name: &str) -> f64 {
    estimate.memory.parts().iter().find(|part| part.0 == name).unwrap().1.as_f64()
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not {expected}");
}

#[test]
fn gpt2_has_the_buckets_that_pytorch_assigns() {
    let buckets = sizes(&estimate("model = 'gpt2', gpus = 8, framework = 'transformers'"), Op::AllReduce);
    let mib: Vec<u64> = buckets.iter().map(|bytes| bytes >> 20).collect();
    assert_eq!(mib, [vec![9], vec![27; 11], vec![168]].concat());
    assert_eq!(buckets.iter().sum::<u64>(), 4 * 124_439_808);
}

#[test]
fn a_bucket_larger_than_the_model_is_one_call_that_nothing_hides() {
    let step =
        |size| estimate(&format!("model = 'gpt2', gpus = 16, micro_batch = 16, bucket_size = '{size}'"));
    assert_eq!(step("1GiB").calls.len(), 1);
    assert!(term(&step("1GiB"), Cost::Data) > term(&step("25MiB"), Cost::Data));
}

#[test]
fn fsdp_gathers_each_layer_twice_and_zero2_once() {
    for (strategy, gathers) in [("fsdp", 1 + 2 * 32), ("zero2", 1 + 32)] {
        let step = estimate(&format!("model = 'llama2-7b', gpus = 8, strategy = '{strategy}'"));
        assert_eq!(sizes(&step, Op::AllGather).len(), gathers);
        assert_eq!(sizes(&step, Op::ReduceScatter).iter().sum::<u64>(), 2 * 6_738_415_616);
    }
}

#[test]
fn hsdp_all_reduces_each_shard_across_nodes() {
    let step = estimate("model = 'llama2-7b', gpus = 32, strategy = 'hsdp', reduce_dtype = 'fp32'");
    assert_eq!(sizes(&step, Op::AllReduce).iter().sum::<u64>(), 4 * 6_738_415_616 / 8);
    assert!(step.calls.iter().all(|call| call.ranks == if call.op == Op::AllReduce { 4 } else { 8 }));
}

#[test]
fn tensor_parallelism_all_reduces_the_stream_four_times_a_layer() {
    let options = "model = 'llama2-7b', gpus = 8, tp = 8, seq_len = 1024, micro_batch = 2";
    // The embedding and the head add one each.
    assert_eq!(sizes(&estimate(options), Op::AllReduce), vec![2 * 1024 * 4096 * 2; 4 * 32 + 2]);
    assert_eq!(sizes(&estimate(&format!("{options}, recompute = 'full'")), Op::AllReduce).len(), 6 * 32 + 2);
    let parallel = estimate(&format!("{options}, sequence_parallel = true"));
    assert_eq!(sizes(&parallel, Op::ReduceScatter).len(), 4 * 32 + 2);
    assert_eq!(sizes(&parallel, Op::AllGather).len(), 6 * 32 + 3);
}

#[test]
fn experts_exchange_their_tokens_four_times_a_layer() {
    let step = estimate("model = 'mixtral-8x7b', gpus = 8, ep = 8, seq_len = 1024");
    assert_eq!(sizes(&step, Op::AllToAll), vec![1024 * 2 * 4096 * 2; 4 * 32]);
    // No expert has a replica, so only the rest is reduced.
    let dense = 46_702_792_704 - 32 * 8 * 3 * 4096 * 14_336;
    assert_eq!(sizes(&step, Op::AllReduce).iter().sum::<u64>(), 4 * dense);
}

#[test]
fn a_context_ring_passes_keys_and_values_to_each_other_rank() {
    let step = estimate("model = 'llama3-8b', gpus = 4, cp = 4, seq_len = 8192, framework = 'megatron'");
    let block = 2 * 2048 * 1024 * 2;
    assert_eq!(sizes(&step, Op::SendRecv), [vec![block; 3 * 32], vec![2 * block; 3 * 32]].concat());
}

#[test]
fn the_bubble_is_the_textbooks() {
    for (chunks, share) in [(1, 7.0 / 16.0), (4, 7.0 / 64.0)] {
        // A model so deep and wide that its head is next to nothing.
        let config = r#"{"model_type": "llama", "num_hidden_layers": 64, "hidden_size": 8192,
                         "num_attention_heads": 64, "vocab_size": 128}"#;
        let model = Arc::new(Model::from_config(&Source::new("config.json", config)).unwrap());
        let options = TrainOptions {
            gpus: Some(8),
            pp: Some(8),
            grad_accum: Some(16),
            virtual_stages: Some(chunks),
            ..TrainOptions::default()
        };
        let step = Step::new(&model, &options, &cluster("")).unwrap().estimate(Constants::catalog());
        let (bubble, optimizer) = (term(&step, Cost::Bubble), term(&step, Cost::Optimizer));
        assert_near(bubble / (step.compute - bubble - optimizer), share, 0.03);
    }
}

#[test]
fn accumulation_spares_ddp_its_traffic_and_fsdp_none() {
    let sent = |strategy: &str, batches: u32| {
        let options =
            format!("model = 'llama3.2-1b', gpus = 16, strategy = '{strategy}', grad_accum = {batches}");
        let trace = try_step(&cluster(""), &options).unwrap().trace(Constants::catalog()).unwrap();
        trace.iter().filter_map(|span| span.call).map(|(bytes, _)| bytes.0).sum::<u64>()
    };
    assert_eq!(sent("ddp", 4), sent("ddp", 1));
    assert_eq!(sent("fsdp", 4), 4 * sent("fsdp", 1));
}

#[test]
fn zero_stages_hold_the_bytes_of_their_paper() {
    for (strategy, bytes) in
        [("ddp", 16.0), ("zero1", 4.0 + 12.0 / 8.0), ("zero2", 2.0 + 14.0 / 8.0), ("fsdp", 2.0)]
    {
        let step = estimate(&format!(
            "model = 'llama2-7b', gpus = 8, framework = 'deepspeed', strategy = '{strategy}'"
        ));
        let state: f64 = ["parameters", "gradients", "optimizer"].iter().map(|name| part(&step, name)).sum();
        assert_near(state, bytes * 6_738_415_616.0, 1e-6);
    }
}

#[test]
fn activations_are_those_of_korthikanti_et_al() {
    // s b h (34 + 5 a s / h) / t bytes a layer with sequence parallelism; 2 s b h / t if recomputed.
    let options = "model = 'gpt-175b', gpus = 8, tp = 8, sequence_parallel = true, framework = 'megatron', \
                   attention = 'unfused'";
    let (s, h, a) = (2048.0, 12288.0, 96.0);
    assert_near(part(&estimate(options), "activations"), 96.0 * s * h * (34.0 + 5.0 * a * s / h) / 8.0, 0.01);
    let selective = estimate(&format!("{options}, recompute = 'selective'"));
    assert_near(part(&selective, "activations"), 96.0 * s * h * 34.0 / 8.0, 0.05);
}

#[test]
fn mfu_counts_six_flops_a_parameter_and_causal_attention() {
    let step =
        estimate("model = 'llama2-7b', gpus = 8, strategy = 'fsdp', seq_len = 4096, recompute = 'full'");
    let per_token = 6.0 * (6_738_415_616.0 - 32_000.0 * 4096.0) + 6.0 * 32.0 * 4096.0 * 4096.0;
    assert_near(step.mfu.unwrap(), step.tokens_per_s() * per_token / (8.0 * 989e12), 1e-4);
}

#[test]
fn a_custom_model_takes_its_measured_time_on_one_gpu() {
    let step = estimate("parameters = '25M', compute_time = '100ms', gpus = 1, grad_accum = 3");
    assert_near(step.time.ms(), 300.0, 0.001);
    assert_eq!((step.mfu, step.calls.len(), step.exposed_communication()), (None, 0, Time::ZERO));
}

#[test]
fn one_slow_gpu_slows_the_jobs_that_use_it() {
    let (healthy, faulty) = (cluster(""), cluster("[[faults]]\nat = 'node1.gpu3'\nspeed = 0.5"));
    let slowdown = |gpus: u32| {
        let options = format!("parameters = '1M', compute_time = '1s', gpus = {gpus}");
        let time = |engine| try_step(engine, &options).unwrap().time(Constants::catalog());
        time(&faulty) / time(&healthy)
    };
    assert_near(slowdown(16), 2.0, 0.001);
    assert_eq!(slowdown(8), 1.0);
}

#[test]
fn a_step_that_does_not_fit_is_priced_with_a_warning() {
    let step = estimate("model = 'llama3-70b', gpus = 8");
    assert!(!step.fits() && step.memory.peak() > Bytes(16 * 70_000_000_000) && step.time > Time::ZERO);
    assert!(step.warnings[0].contains("fsdp"), "{:?}", step.warnings);
}

#[test]
fn the_terms_are_the_average_gpus_although_the_first_stage_has_no_experts() {
    let options =
        "model = 'deepseek-v3', framework = 'megatron', strategy = 'zero1', ep = 4, grad_accum = 256";
    let [piped, whole] = ["gpus = 64, pp = 16", "gpus = 4"].map(|cut| estimate(&format!("{options}, {cut}")));
    // The same micro-batches are shared among 16 times the GPUs.
    assert_near(term(&piped, Cost::Matrix) / term(&whole, Cost::Matrix), 1.0 / 16.0, 1e-6);
    assert!(term(&piped, Cost::Expert) > term(&whole, Cost::Expert) / 16.0);
}

#[test]
fn experts_on_later_stages_must_be_reduced_too() {
    // The first stage has the three dense layers, and no expert.
    let step = estimate("model = 'deepseek-v3', gpus = 64, pp = 16, seq_len = 64, framework = 'megatron'");
    let experts = 4.0 * 256.0 * 3.0 * 7168.0 * 2048.0 * 4.0;
    assert!(term(&step, Cost::Data).0 > 0.8 * experts / 450e9, "{:?}", step.terms);
}

#[test]
fn expert_groups_stay_in_a_rack_unless_the_job_fills_the_racks() {
    let step = |nodes: u32, gpus: u32| {
        let mut spec: Spec = presets::source("gb200-nvl72").unwrap().toml().unwrap();
        spec.set("fabric.nodes", &nodes.to_string()).unwrap();
        let engine = Engine::new(Arc::new(spec.build().unwrap()), Settings::default());
        let options = format!("model = 'qwen3-235b-a22b', gpus = {gpus}, ep = 32, strategy = 'fsdp'");
        let step = try_step(&engine, &options).unwrap().estimate(Constants::catalog());
        let exchange = step.calls.iter().find(|call| call.op == Op::AllToAll).unwrap().time;
        (exchange, step.warnings.iter().any(|warning| warning.contains("straddle")))
    };
    let (in_one_rack, _) = step(18, 64);
    assert_eq!([step(64, 256), step(72, 256)], [(in_one_rack, false); 2]);
    let (cut, warned) = step(72, 288);
    assert!(warned && cut > in_one_rack * 2.0);
}

#[test]
fn megatron_launches_a_product_for_each_local_expert() {
    let launches = |ep: u32| {
        let options =
            format!("model = 'qwen3-30b-a3b', gpus = 64, ep = {ep}, seq_len = 16, framework = 'megatron'");
        term(&estimate(&options), Cost::Launch)
    };
    // 128 experts take 768 products a layer, where the rest of it has about a hundred kernels.
    assert!(launches(1) > launches(64) * 4.0);
}

#[test]
fn context_parallelism_pays_for_merging_partial_results() {
    let traffic = |cp: u32| {
        let options = format!("model = 'llama3-8b', gpus = 8, cp = {cp}, micro_batch = {cp}, seq_len = 8192");
        term(&estimate(&options), Cost::MemoryBound)
    };
    assert!(traffic(8) > traffic(2) && traffic(2) > traffic(1));
}

#[test]
fn the_planners_bound_holds_for_a_trainer_calibrated_as_fast() {
    let step = try_step(&cluster(""), "model = 'llama3-8b', gpus = 1, grad_accum = 64").unwrap();
    let mut constants = Constants::catalog().clone();
    constants.set(step.workload.knobs.pace, 0.7);
    assert!(step.workload.least_time(&constants) <= step.time(&constants));
}

#[test]
fn layers_with_experts_that_alternate_with_dense_ones_reach_every_stage() {
    let config = r#"{"model_type": "llama4_text", "num_hidden_layers": 8, "hidden_size": 64,
                     "num_attention_heads": 4, "vocab_size": 128, "intermediate_size": 32,
                     "intermediate_size_mlp": 96, "num_local_experts": 4, "num_experts_per_tok": 1,
                     "interleave_moe_layer_step": 2}"#;
    let model = Arc::new(Model::from_config(&Source::new("config.json", config)).unwrap());
    // Attention and norms; a dense network; a router, four experts and a shared one.
    let layers = 8 * (4 * 64 * 64 + 2 * 64) + 4 * 3 * 64 * 96 + 4 * (64 * 4 + 5 * 3 * 64 * 32);
    assert_eq!(model.parameters(1), f64::from(layers + 2 * 128 * 64 + 64));
    let options = toml::from_str("gpus = 4\npp = 4\nframework = 'megatron'").unwrap();
    let stages = Workload::new(&model, &options, cluster("").topology()).unwrap().stages;
    assert!(stages.iter().all(|stage| stage.parts.0[1..3] == [1, 1]), "{stages:?}");
}

fn random_options(random: &mut fastrand::Rng) -> String {
    let mut options = Vec::new();
    for (key, values) in [
        ("model", "'gpt2' 'llama3-8b' 'deepseek-v3' 'gemma2-9b' 'bert-base' 'mixtral-8x7b'"),
        ("gpus", "1 12 16 48 64"),
        ("strategy", "'ddp' 'zero1' 'zero2' 'fsdp' 'hsdp'"),
        ("framework", "'pytorch' 'transformers' 'megatron' 'deepspeed'"),
        ("precision", "'bf16' 'fp8' 'fp32'"),
        ("recompute", "'none' 'selective' 'full'"),
        ("sequence_parallel", "true false"),
        ("tp", "1 1 2 4"),
        ("pp", "1 1 2 3 16"),
        ("cp", "1 1 2"),
        ("ep", "1 1 1 4"),
        ("virtual_stages", "1 3"),
        ("grad_accum", "1 2 9"),
        ("seq_len", "7 512 8192"),
    ] {
        let values: Vec<&str> = values.split(' ').collect();
        options.push(format!("{key} = {}", values[random.usize(..values.len())]));
    }
    options.join(", ")
}

#[test]
fn any_layout_takes_as_long_as_its_timeline_run_span_by_span() {
    let (engine, constants, mut random) = (cluster(""), Constants::catalog(), fastrand::Rng::with_seed(5));
    let layouts = std::iter::repeat_with(|| random_options(&mut random));
    for (step, options) in
        layouts.filter_map(|options| Some((try_step(&engine, &options).ok()?, options))).take(200)
    {
        let (time, trace) = (step.time(constants), step.trace(constants).unwrap());
        let computed = trace.iter().filter(|span| span.lane == "compute").map(|span| span.end - span.start);
        assert!((computed.sum::<Time>() / time - 1.0).abs() < 1e-6, "{options}");
        let terms: Time = step.terms(constants).iter().map(|term| term.1).sum();
        assert!((terms / time - 1.0).abs() < 1e-6, "{options}");
        assert!(step.mfu(time).is_some_and(|mfu| mfu > 0.0 && mfu < 1.0), "{options}");
        for lane in ["compute", "model parallel", "data parallel", "across replicas"] {
            let spans: Vec<_> = trace.iter().filter(|span| span.lane == lane).collect();
            assert!(
                spans.windows(2).all(|pair| pair[1].start.0 >= pair[0].end.0 - 1e-9),
                "{lane}: {options}"
            );
        }
    }
}
