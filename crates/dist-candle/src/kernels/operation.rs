//! Makes a [`Kernel`] a node of candle's graph.

use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    bail,
};

/// One gradient for each input. Only one that is not wanted may be `None`.
pub(crate) type Gradients = Vec<Option<Vec<f32>>>;

/// An operation on one to three row-major tensors, whose shapes its maker has checked.
pub(crate) trait Kernel: Send + Sync + 'static {
    /// Fills `output`, which starts as zeros.
    fn forward(&self, inputs: &[&[f32]], output: &mut [f32]) -> Result<()>;

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients>;
}

/// What a backward pass is given.
pub(crate) struct Backward<'a> {
    pub(super) inputs: &'a [&'a [f32]],
    pub(super) output: &'a [f32],
    /// The gradient of the output.
    pub(super) gradient: &'a [f32],
    /// For each input, whether it depends on a variable.
    pub(super) wanted: &'a [bool],
}

/// Whether the kernels serve these tensors. Any others take candle's own differentiable operations.
pub(crate) fn can_run(tensors: &[&Tensor]) -> bool {
    tensors.iter().all(|tensor| {
        let fits_f32 = matches!(tensor.dtype(), DType::F32 | DType::BF16 | DType::F16);
        tensor.device().is_cpu() && fits_f32 && tensor.elem_count() > 0
    })
}

/// Runs `kernel` in f32. The result has this `shape`, and the type of the first input.
pub(crate) fn apply(
    kernel: impl Kernel,
    inputs: &[&Tensor],
    shape: impl Into<Shape>,
) -> Result<Tensor> {
    let operation = Operation { kernel: Box::new(kernel), shape: shape.into() };
    let plain = inputs.iter().map(|input| input.to_dtype(DType::F32)?.contiguous());
    let output = match &plain.collect::<Result<Vec<_>>>()?[..] {
        [first] => first.apply_op1(operation),
        [first, second] => first.apply_op2(second, operation),
        [first, second, third] => first.apply_op3(second, third, operation),
        _ => bail!("a kernel takes one to three tensors"),
    };
    output?.to_dtype(inputs[0].dtype())
}

struct Operation {
    kernel: Box<dyn Kernel>,
    shape: Shape,
}

const NAME: &str = "dist-candle's kernel";

fn elements<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [f32]> {
    match (storage, layout.contiguous_offsets()) {
        (CpuStorage::F32(all), Some((start, end))) => Ok(&all[start..end]),
        _ => bail!("{NAME} needs contiguous f32 tensors"),
    }
}

impl Operation {
    fn forward(&self, inputs: &[(&CpuStorage, &Layout)]) -> Result<(CpuStorage, Shape)> {
        let inputs = inputs.iter().map(|(storage, layout)| elements(storage, layout));
        let mut output = vec![0.0; self.shape.elem_count()];
        self.kernel.forward(&inputs.collect::<Result<Vec<_>>>()?, &mut output)?;
        Ok((CpuStorage::F32(output), self.shape.clone()))
    }

    fn backward<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let gradient = gradient.contiguous()?;
        let tensors = inputs.into_iter().chain([output, &gradient]);
        let locks = Vec::from_iter(tensors.map(Tensor::storage_and_layout));
        let slices = locks.iter().map(|(storage, layout)| match &**storage {
            Storage::Cpu(storage) => elements(storage, layout),
            _ => bail!("{NAME} runs on the CPU"),
        });
        let slices = slices.collect::<Result<Vec<_>>>()?;
        let wanted = inputs.map(Tensor::track_op);
        let pass = Backward {
            inputs: &slices[..N],
            output: slices[N],
            gradient: slices[N + 1],
            wanted: &wanted,
        };
        let mut results = [const { None }; N];
        for (index, values) in self.kernel.backward(&pass)?.into_iter().enumerate().take(N) {
            let input = inputs[index];
            let values = values.filter(|_| wanted[index]);
            let tensor = values.map(|it| Tensor::from_vec(it, input.shape(), input.device()));
            results[index] = tensor.transpose()?;
        }
        Ok(results)
    }
}

impl CustomOp1 for Operation {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        self.forward(&[(storage, layout)])
    }

    fn bwd(&self, input: &Tensor, output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.backward([input], output, gradient).map(|[only]| only)
    }
}

impl CustomOp2 for Operation {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(
        &self,
        first: &CpuStorage,
        first_layout: &Layout,
        second: &CpuStorage,
        second_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.forward(&[(first, first_layout), (second, second_layout)])
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.backward([first, second], output, gradient).map(Into::into)
    }
}

impl CustomOp3 for Operation {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(
        &self,
        first: &CpuStorage,
        first_layout: &Layout,
        second: &CpuStorage,
        second_layout: &Layout,
        third: &CpuStorage,
        third_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.forward(&[(first, first_layout), (second, second_layout), (third, third_layout)])
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.backward([first, second, third], output, gradient).map(Into::into)
    }
}
