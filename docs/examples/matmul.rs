//! A threaded Q2_0 matmul through the Rust API: `cargo run --example matmul`.

use ternel::{Activation, Engine, Format, Matmul, Shape};

fn compute_matmul() -> Result<Vec<f32>, ternel::Error> {
    let (format, rows, length, tokens, threads) = (Format::Q2_0, 512, 1024, 24, 4);
    let engine = Engine::default();
    let values: Vec<f32> = (0..rows * length).map(|index| (index / length % 3) as f32 - 1.0).collect();
    let row_bytes = format.row_bytes(length)?;
    let mut weights = vec![0; rows * row_bytes];
    engine.quantize(format, &values, &mut weights)?;

    let plan = Matmul::new(engine, Shape { format, activation: Activation::Q8_0, rows, length, tokens }, threads)?;
    let mut prepared = vec![0; plan.prepared_bytes()];
    plan.prepare_f32(&vec![127.0; tokens * length], length, &mut prepared)?;

    let mut out = vec![0.0; tokens * rows];
    let job = plan.job(&weights, row_bytes, &prepared, &mut out, rows)?;
    std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..threads).map(|_| scope.spawn(|| job.work(&mut vec![0; plan.scratch_bytes()]))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })?;
    Ok(out)
}

fn main() -> Result<(), ternel::Error> {
    println!("{:?}", &compute_matmul()?[..3]);
    Ok(())
}

#[test]
fn constant_rows_give_the_expected_dot_products() {
    for (index, result) in compute_matmul().unwrap().into_iter().enumerate() {
        assert_eq!(result, [-130048.0, 0.0, 130048.0][index % 512 % 3]);
    }
}
