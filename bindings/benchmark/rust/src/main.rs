//! One rank of run.py, in Rust.

fn main() -> ddpffi::Result<()> {
    let (group, mut values) = (
        ddpffi::Group::from_env(&Default::default())?,
        [0.0_f32; 256],
    );
    for _ in 0..100 {
        let start = std::time::Instant::now();
        for _ in 0..2000 {
            group.all_reduce(&mut values, ddpffi::Op::Sum)?;
        }
        println!("{}", start.elapsed().as_secs_f64() / 2000.0);
    }
    group.close()
}
