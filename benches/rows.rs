//! The row functions on one thread and in cache, compared with ggml's and ferrox-quant's in the same run.
//! `make bench` runs it with the tools that build the hosts.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use data::Distribution;
use fastrand::Rng;
use ferrox_quant::ternary as ferrox;
use libloading::Library;
use std::hint::black_box;
use std::process::Command;
use std::time::Duration;
use ternel::testing::data;
use ternel::{Activation, Engine, Format};

type VecDot = unsafe extern "C" fn(i32, *mut f32, usize, *const u8, usize, *const u8, usize, i32);

fn run_hosts_script(arguments: &[&str]) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/hosts.py");
    let output =
        Command::new("python3").arg(script).args(arguments).stderr(std::process::Stdio::inherit()).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn load_host(name: &str) -> Library {
    // SAFETY: the library is a pinned build of ggml, whose `ggml_cpu_init` takes and returns nothing.
    unsafe {
        let library = Library::new(format!("{}/libggml-cpu.so", run_hosts_script(&[name]))).unwrap();
        library.get::<unsafe extern "C" fn()>(b"ggml_cpu_init").unwrap()();
        library
    }
}

fn compare_with_ggml(criterion: &mut Criterion) {
    const ROW_COUNT: usize = 16;
    // SAFETY: this is Ternel's library, which cargo leaves beside the benchmark.
    let ternel = unsafe { Library::new(std::env::current_exe().unwrap().with_file_name("libternel.so")).unwrap() };
    let current = &run_hosts_script(&["--isa", Engine::default().isa().name()]);
    let libraries = [("ternel", ternel), ("current", load_host(current)), ("scalar", load_host("scalar"))];
    let mut group = criterion.benchmark_group("ggml_vec_dot_q2_0_q8_0");
    for row_length in [64, 192, 640, 4096, 17408] {
        let mut rng = Rng::with_seed(1);
        let weights = data::weights(&mut rng, Format::Q2_0, ROW_COUNT * row_length, Distribution::Ternary);
        let input = data::activations(&mut rng, Activation::Q8_0, row_length, Distribution::Ternary);
        group.throughput(Throughput::Elements((ROW_COUNT * row_length) as u64));
        for (name, library) in &libraries {
            // SAFETY: `VecDot` is the signature of ggml's dot products.
            let dot = unsafe { *library.get::<VecDot>(b"ggml_vec_dot_q2_0_q8_0").unwrap() };
            let (row_bytes, mut result) = (weights.len() / ROW_COUNT, 0.0);
            // SAFETY: `row` and `input` each encode `row_length` elements.
            let mut compute_dot = |row: &[u8]| unsafe {
                dot(row_length as i32, &raw mut result, 0, row.as_ptr(), 0, input.as_ptr(), 0, 1)
            };
            group.bench_function(BenchmarkId::new(*name, row_length), |bencher| {
                bencher.iter(|| weights.chunks(row_bytes).for_each(&mut compute_dot))
            });
        }
    }
}

fn compare_with_ferrox(criterion: &mut Criterion) {
    const ROW_LENGTH: usize = 4096;
    let (engine, mut rng) = (Engine::default(), Rng::with_seed(1));
    for (format, layout) in [(Format::TQ1_0, ferrox::TQ1_0), (Format::PTQ1_0, ferrox::PTQ1_0)] {
        let (row, values) =
            (data::weights(&mut rng, format, ROW_LENGTH, Distribution::Ternary), data::floats(&mut rng, ROW_LENGTH));
        let (ternel_input, ferrox_input) = (
            data::activations(&mut rng, Activation::Q8_0, ROW_LENGTH, Distribution::Ternary),
            ferrox_quant::quantize_activations_q8(&values),
        );
        let (mut bytes, mut weights, mut floats) = (row.clone(), vec![0; ROW_LENGTH], vec![0.0; ROW_LENGTH]);
        let mut group = criterion.benchmark_group(format.name());
        group.throughput(Throughput::Elements(ROW_LENGTH as u64));
        macro_rules! bench_both {
            ($name:literal, $ternel:expr, $ferrox:expr) => {
                group.bench_function(BenchmarkId::new("ternel", $name), |bencher| bencher.iter(|| $ternel));
                group.bench_function(BenchmarkId::new("ferrox", $name), |bencher| bencher.iter(|| $ferrox));
            };
        }
        let row = || black_box(&row[..]);
        bench_both!(
            "dot",
            engine.dot(format, row(), Activation::Q8_0, &ternel_input),
            ferrox::dot_trits_q8(row(), layout, &ferrox_input)
        );
        bench_both!("dot_f32", engine.dot_f32(format, row(), &values), ferrox::dot_trits_f32(row(), layout, &values));
        bench_both!("dequantize", engine.dequantize(format, row(), &mut floats), ferrox::dequant_trits(row(), layout));
        bench_both!(
            "quantize",
            engine.quantize(format, black_box(&values), &mut bytes),
            ferrox::quantize_trits(black_box(&values), layout)
        );
        bench_both!("unpack", engine.unpack(format, row(), &mut weights), {
            let blocks =
                row().chunks(format.block_bytes()).zip(black_box(&mut weights).chunks_mut(format.block_length()));
            blocks.for_each(|(block, out)| ferrox::unpack_trits(block, layout, out));
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(600));
    targets = compare_with_ggml, compare_with_ferrox
}
criterion_main!(benches);
