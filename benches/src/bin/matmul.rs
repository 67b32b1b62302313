//! dist-nn's matmul and conv2d on one thread, beside PyTorch and the `gemm` crate.

use anyhow::Result;
use dist_benches::{
    BEST_ALLOCATOR, Conversation, Rounds, Section, median_seconds, peer_file, python, rounds,
    stay_on_one_core,
};
use dist_core::ndarray::{ArrayView2, ArrayViewMut2, ShapeBuilder};
use dist_core::{
    Buffer, BufferPool, Context, Init, Layer, Mode, RandomKey, Stash, Tensor, ThreadPool,
};

/// The three products of `gpt-tiny`'s widest layer on one micro-batch, attention's, and a large one.
const CASES: [([usize; 3], &str); 8] = [
    ([256, 128, 512], ""),
    ([256, 512, 128], ":bt"),
    ([128, 256, 512], ":at"),
    ([256, 512, 128], ""),
    ([256, 128, 512], ":bt"),
    ([512, 256, 128], ":at"),
    ([64, 32, 64], ":bt"),
    ([1024, 1024, 1024], ""),
];

/// We have one layout, channels first, and PyTorch has two.
const CONVOLUTIONS: [&str; 2] = ["conv2d, same layout", "conv2d, channels last"];

fn random(len: usize) -> Result<Buffer<f32>> {
    let mut values = Buffer::zeros(len)?;
    Init::Xavier { fan_in: 3, fan_out: 3 }.fill(RandomKey::new(0), 0, &mut values);
    Ok(values)
}

fn gflops(operations: usize, work: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(operations as f64 / median_seconds((2_000_000_000 / operations).max(7), work)? / 1e9)
}

/// Ours, then `gemm`'s.
fn products(threads: &ThreadPool, [m, k, n]: [usize; 3], layout: &str) -> Result<[f64; 2]> {
    let (a, b, mut c) = (random(m * k)?, random(k * n)?, random(m * n)?);
    let a = ArrayView2::from_shape((m, k).set_f(layout == ":at"), &a)?;
    let b = ArrayView2::from_shape((k, n).set_f(layout == ":bt"), &b)?;
    let mut c = ArrayViewMut2::from_shape((m, n), &mut c)?;
    let ours = gflops(2 * m * k * n, || Ok(dist_nn::matmul(threads, a, b, c.view_mut())?))?;
    let theirs = gflops(2 * m * k * n, || {
        let (a_strides, b_strides) = (a.strides(), b.strides());
        // SAFETY: the pointers and strides are those of live views of these extents.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                m, n, k,
                c.as_mut_ptr(), 1, n as isize, false,
                a.as_ptr(), a_strides[1], a_strides[0],
                b.as_ptr(), b_strides[1], b_strides[0],
                0.0, 1.0, false, false, false, gemm::Parallelism::None,
            );
        };
        Ok(())
    })?;
    Ok([ours, theirs])
}

fn convolution(threads: &ThreadPool) -> Result<f64> {
    let (buffers, weight) = (BufferPool::default(), random(64 * 64 * 9)?);
    let context = Context::new(Mode::Evaluate, &buffers, threads);
    let layer = dist_nn::Conv2d::new("conv", 64, 64, 3).with_padding(1).without_bias();
    let mut inputs =
        vec![Tensor::from_slice(&buffers, &[32, 64, 28, 28], &random(32 * 64 * 784)?)?];
    gflops(2 * 32 * 64 * 64 * 9 * 784, || {
        let mut stash = Stash::new();
        layer.forward(&context, &[&weight], std::mem::take(&mut inputs), &mut stash)?;
        inputs.push(stash.pop()?);
        Ok(())
    })
}

fn main() -> Result<()> {
    let (mut figures, mut section) = (Rounds::default(), Section::new(rounds(25)));
    stay_on_one_core()?;
    let threads = ThreadPool::new(1)?;
    let mut names = CASES.map(|([m, k, n], layout)| format!("{m}x{k}x{n}{layout}")).to_vec();
    names.extend(CONVOLUTIONS.map(String::from));
    let mut peer =
        Conversation::start(python()?.envs(BEST_ALLOCATOR).arg(peer_file("matmul_torch.py")))?;
    // This waits until the peer has started.
    peer.ask::<1>(&names[0])?;
    for _ in 0..section.rounds() {
        for (index, name) in names.iter().enumerate() {
            let [torch] = peer.ask(name)?;
            figures.record(format!("torch {name}"), torch);
            let Some(&(sizes, layout)) = CASES.get(index) else {
                figures.record(name, convolution(&threads)?);
                continue;
            };
            let [ours, gemm] = products(&threads, sizes, layout)?;
            figures.record(name, ours);
            figures.record(format!("gemm {name}"), gemm);
        }
    }
    peer.finish()?;
    section.table("case | GFLOP/s | against PyTorch | against `gemm`");
    for name in &names {
        let against = |peer: &str| figures.ratio(name, &format!("{peer} {name}"));
        let gemm =
            if name.starts_with("conv2d") { String::new() } else { against("gemm").to_string() };
        section.row(format!(
            "{name} | {:.0} | {} | {gemm}",
            figures.median(name),
            against("torch")
        ));
        section.bar(name, against("torch"));
    }
    section.plot_bars("times as fast as PyTorch")?;
    section.publish()
}
