use dist_amp::{LossScaler, MixedLayer, Precision, Weights, WorkingCopy};
use dist_core::{
    BufferPool, Context, DType, Layer, Mode, RandomKey, Real, Result, Stash, Tensor, ThreadPool,
    bf16, f16,
};

const HALVES: [Precision; 2] = [Precision::BF16, Precision::F16];
const WIDTH: usize = 1_000;

/// `y = w·x²`, element by element. It stashes `x`, and `x²`, which 16 bits cannot hold exactly.
struct Square;

fn product<T: Real>(context: &Context<'_>, left: &[T], right: &[T]) -> Result<Tensor> {
    let values: Vec<T> = left.iter().zip(right).map(|(&left, &right)| left * right).collect();
    Tensor::from_slice(context.buffers, &[values.len()], &values)
}

impl<T: Real> Layer<T> for Square {
    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        mut inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let square = product::<T>(context, inputs[0].as_slice()?, inputs[0].as_slice()?)?;
        let output = product(context, weights[0], square.as_slice()?)?;
        stash.push(square);
        stash.push(std::mem::replace(&mut inputs[0], output));
        Ok(inputs)
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let (input, square, slope) = (stash.pop()?, stash.pop()?, output_gradients[0].as_slice()?);
        stash.push(product::<T>(context, slope, square.as_slice()?)?);
        stash.push(square);
        let twice: Vec<T> = input.as_slice::<T>()?.iter().map(|&x| x + x).collect();
        Ok(vec![product(context, product(context, &twice, weights[0])?.as_slice()?, slope)?])
    }

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        stash.pop()?.as_slice::<T>()?;
        gradients[0].copy_from_slice(stash.pop()?.as_slice()?);
        Ok(())
    }
}

struct Bench(BufferPool, ThreadPool);

impl Bench {
    fn new() -> Self {
        Self(BufferPool::default(), ThreadPool::new(1).unwrap())
    }

    fn context(&self) -> Context<'_> {
        Context::new(Mode::Train, &self.0, &self.1)
    }

    fn tensors<T: Real>(&self, values: &[T]) -> Vec<Tensor> {
        vec![Tensor::from_slice(&self.0, &[values.len()], values).unwrap()]
    }

    /// The outputs, input gradients and weight gradients of one layer, for the loss `slope`·Σy.
    fn step(&self, precision: Precision, weights: Weights, slope: f32) -> [Vec<f32>; 3] {
        let (layer, context) = (MixedLayer::new(&Square, precision).unwrap(), self.context());
        let (mut stash, mut gradient) = (Stash::new(), vec![f32::NAN; WIDTH]);
        let inputs = self.tensors(&random("inputs"));
        let outputs = layer.forward(&context, &[weights], inputs, &mut stash).unwrap();
        let slopes = precision.narrow(&self.0, self.tensors(&[slope; WIDTH])).unwrap();
        let back = layer.backward(&context, &[weights], slopes, stash, &mut [&mut gradient]);
        let wide = |tensors: Vec<Tensor>| {
            assert_eq!(tensors[0].dtype(), precision.dtype());
            precision.widen(&self.0, tensors).unwrap()[0].as_slice::<f32>().unwrap().to_vec()
        };
        [wide(outputs), wide(back.unwrap()), gradient]
    }
}

fn random(name: &str) -> Vec<f32> {
    (0..WIDTH as u64).map(|at| 0.5 + RandomKey::new(1).named(name).uniform(at) as f32).collect()
}

fn rounded(precision: Precision, value: f32) -> f32 {
    match precision {
        Precision::BF16 => bf16::from_f32(value).to_f32(),
        Precision::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    }
}

#[test]
fn values_are_rounded_between_layers_and_passes_and_nowhere_else() {
    let (bench, master, inputs) = (Bench::new(), random("weights"), random("inputs"));
    for precision in [Precision::F32, Precision::BF16, Precision::F16] {
        let round = |value| rounded(precision, value);
        let working = WorkingCopy::new(precision, &master).unwrap();
        let [outputs, back, gradient] = bench.step(precision, working.weights(&master), 0.3);
        for (at, (&weight, &x)) in master.iter().zip(&inputs).enumerate() {
            assert_eq!(outputs[at], round(round(weight) * (x * x)));
            assert_eq!(back[at], round(2.0 * round(x) * round(weight) * round(0.3)));
            assert_eq!(gradient[at], round(0.3) * round(x * x));
        }
    }
}

#[test]
fn the_stash_is_halved_and_the_two_backward_halves_give_the_bits_of_one() {
    let (bench, master) = (Bench::new(), random("weights"));
    for precision in HALVES {
        let (layer, context) = (MixedLayer::new(&Square, precision).unwrap(), bench.context());
        let working = WorkingCopy::new(precision, &master).unwrap();
        let weights = [working.weights(&master)];
        let (mut stash, mut gradient) = (Stash::new(), vec![f32::NAN; WIDTH]);
        layer.forward(&context, &weights, bench.tensors(&random("inputs")), &mut stash).unwrap();
        assert_eq!(stash.bytes(), 2 * WIDTH * 2);
        let slopes = precision.narrow(&bench.0, bench.tensors(&[0.3f32; WIDTH])).unwrap();
        let back = layer.backward_input(&context, &weights, slopes, &mut stash).unwrap();
        assert_eq!(stash.bytes(), WIDTH * (2 + 4), "only the saved activation is narrowed");
        layer.backward_weights(&context, stash, &mut [&mut gradient]).unwrap();

        let [_, whole_back, whole_gradient] = bench.step(precision, weights[0], 0.3);
        let back = precision.widen(&bench.0, back).unwrap();
        assert_eq!(back[0].as_slice::<f32>().unwrap(), whole_back);
        assert_eq!(gradient, whole_gradient);
    }
}

#[test]
fn small_f16_gradients_vanish_without_scaling_and_survive_with_it() {
    let (bench, master, tiny) = (Bench::new(), random("weights"), 1e-8);
    let gradient = |precision, slope| {
        let working = WorkingCopy::new(precision, &master).unwrap();
        let [.., gradient] = bench.step(precision, working.weights(&master), slope);
        gradient
    };
    let exact = gradient(Precision::F32, tiny);
    let near = |gradient: &[f32], tolerance: f32| {
        gradient.iter().zip(&exact).all(|(got, exact)| (got / exact - 1.0).abs() < tolerance)
    };
    assert_eq!(gradient(Precision::F16, tiny), [0.0; WIDTH]);
    let scaler = LossScaler::default();
    let mut scaled = gradient(Precision::F16, tiny * scaler.scale());
    assert!(scaler.unscale(&mut scaled) && near(&scaled, 1e-3));
    assert!(near(&gradient(Precision::BF16, tiny), 1e-2), "bf16 needs no scaling");
    assert!(!scaler.unscale(&mut gradient(Precision::F16, scaler.scale())), "65,536 overflows");
}

#[test]
fn loaded_weights_are_used_and_stay_put_at_learning_rate_zero() {
    let bench = Bench::new();
    let stored: Vec<f16> = random("stored").into_iter().map(f16::from_f32).collect();
    let mut master = random("weights");
    let mut working = WorkingCopy::new(Precision::F16, &master).unwrap();
    Weights::F16(&stored).widen_into(&mut master).unwrap();
    working.refresh(&master).unwrap();

    let results = bench.step(Precision::F16, working.weights(&master), 1.0);
    assert_eq!(results, bench.step(Precision::F16, Weights::F16(&stored), 1.0));
    master.iter_mut().zip(&results[2]).for_each(|(weight, slope)| *weight -= 0.0 * slope);
    working.refresh(&master).unwrap();
    assert!(matches!(working.weights(&master), Weights::F16(now) if now == stored));
}

#[test]
fn updates_too_small_for_16_bits_add_up_in_the_master() {
    let mut master = [1.0f32];
    let mut working = WorkingCopy::new(Precision::BF16, &master).unwrap();
    for _ in 0..1_024 {
        master[0] += 1.0 / 4_096.0;
        working.refresh(&master).unwrap();
    }
    assert!(matches!(working.weights(&master), Weights::BF16([now]) if now.to_f32() == 1.25));
}

#[test]
fn other_tensors_pass_through_and_come_back_as_they_were() {
    let (bench, master) = (Bench::new(), random("weights"));
    let (layer, context) = (MixedLayer::new(&Square, Precision::F16).unwrap(), bench.context());
    let weights = [Weights::Full(&master[..])];
    let mut stash = Stash::new();
    stash.push(Tensor::from_slice(&bench.0, &[1], &[f16::ONE]).unwrap());
    stash.push_exact(Tensor::from_slice(&bench.0, &[1], &[0.1f32]).unwrap());
    let mut inputs = bench.tensors(&master);
    inputs.push(Tensor::from_slice(&bench.0, &[1], &[70_001u32]).unwrap());
    let mut outputs = layer.forward(&context, &weights, inputs, &mut stash).unwrap();
    assert_eq!(outputs.pop().unwrap().as_slice::<u32>().unwrap(), [70_001]);

    struct Inspect;
    impl Layer for Inspect {
        fn forward(
            &self,
            _: &Context<'_>,
            _: &[&[f32]],
            inputs: Vec<Tensor>,
            _: &mut Stash,
        ) -> Result<Vec<Tensor>> {
            Ok(inputs)
        }

        fn backward_input(
            &self,
            _: &Context<'_>,
            _: &[&[f32]],
            slopes: Vec<Tensor>,
            stash: &mut Stash,
        ) -> Result<Vec<Tensor>> {
            assert_eq!([stash.pop()?.dtype(), stash.pop()?.dtype()], [DType::F32; 2]);
            assert_eq!(stash.pop()?.as_slice::<f32>()?, [0.1]);
            assert_eq!(stash.pop()?.as_slice::<f16>()?, [f16::ONE]);
            Ok(slopes)
        }
    }
    let inspect = MixedLayer::new(&Inspect, Precision::F16).unwrap();
    inspect.backward_input(&context, &[], outputs, &mut stash).unwrap();
}

#[test]
fn full_precision_copies_nothing_and_serves_f64() {
    let (bench, master) = (Bench::new(), [0.1f64, 0.2]);
    let working = WorkingCopy::new(Precision::F32, &master).unwrap();
    let weights = working.weights(&master).slice(1..2);
    assert!(matches!(weights, Weights::Full(lent) if std::ptr::eq(lent, &master[1..])));
    let layer = MixedLayer::new(&Square, Precision::F32).unwrap();
    let outputs =
        layer.forward(&bench.context(), &[weights], bench.tensors(&[0.3f64]), &mut Stash::new());
    assert_eq!(outputs.unwrap()[0].as_slice::<f64>().unwrap(), [0.2 * (0.3 * 0.3)]);
    let stats = bench.0.stats();
    assert_eq!(stats.allocations + stats.reuses, 3, "the input, its square and the output");
}

#[test]
fn a_steady_step_takes_all_its_memory_from_the_pool() {
    let (bench, master) = (Bench::new(), random("weights"));
    let working = WorkingCopy::new(Precision::BF16, &master).unwrap();
    let allocations = [(); 3].map(|()| {
        bench.step(Precision::BF16, working.weights(&master), 1.0);
        bench.0.stats().allocations
    });
    assert_eq!(allocations, [allocations[0]; 3]);
}

#[test]
fn misuse_is_an_error() {
    let expected = "master weights of f16 training: expected f32, got f64";
    assert_eq!(WorkingCopy::new(Precision::F16, &[1f64]).unwrap_err().to_string(), expected);
    assert_eq!(MixedLayer::<f64>::new(&Square, Precision::F16).unwrap_err().to_string(), expected);
    let mut working = WorkingCopy::new(Precision::F16, &[1f32]).unwrap();
    assert!(working.refresh(&[1f32, 2.0]).is_err());
    assert!(working.weights(&[1f32]).widen_into(&mut [0.0; 2]).is_err());
    let layer = MixedLayer::<f32>::new(&Square, Precision::F16).unwrap();
    assert!(layer.backward_weights(&Bench::new().context(), Stash::new(), &mut []).is_err());
}

#[test]
fn a_precision_prints_and_parses_in_any_case() {
    for (text, precision) in
        [("F32", Precision::F32), ("Bf16", Precision::BF16), ("f16", Precision::F16)]
    {
        assert_eq!(text.parse::<Precision>().unwrap(), precision);
        assert_eq!(precision.to_string(), text.to_lowercase());
        assert_eq!(serde_json::from_value::<Precision>(text.into()).unwrap(), precision);
        assert_eq!(serde_json::to_value(precision).unwrap(), text.to_lowercase());
    }
    let message = "fp8".parse::<Precision>().unwrap_err().to_string();
    assert_eq!(message, r#"precision: expected f32, bf16 or f16, got "fp8""#);
}
