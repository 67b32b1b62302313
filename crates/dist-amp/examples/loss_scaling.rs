//! A gradient that is too small for f16 is lost without a loss scale, and learned from with one.

use dist_amp::{LossScaler, ScalerConfig};
use dist_core::{Result, f16};

/// Minimises 10⁻⁹ × (weight - 3)² ÷ 2, with a backward pass that rounds to f16.
fn train(config: ScalerConfig) -> Result<(f32, LossScaler)> {
    let mut weight = 0.0f32;
    let mut scaler = LossScaler::new(config)?;
    for _ in 0..50 {
        let mut gradient = [f16::from_f32(scaler.scale() * 1e-9 * (weight - 3.0)).to_f32()];
        let finite = scaler.unscale(&mut gradient);
        if scaler.update(finite)? {
            weight -= 2e8 * gradient[0];
        }
    }
    Ok((weight, scaler))
}

fn main() -> Result<()> {
    for config in [ScalerConfig::fixed(1.0), ScalerConfig::default()] {
        let (weight, scaler) = train(config)?;
        println!("at a scale of {}, the weight gets to {weight:.3} of 3", scaler.scale());
    }
    Ok(())
}
