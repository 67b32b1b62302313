//! An input is a payload without its checksum. Its label picks the type and the method.

use dist_compress::{Compression, PayloadCodec};
use dist_core::{Float, Real, bf16, f16};

const MAX_ELEMENTS: usize = 1 << 14;
const METHODS: &str = "none f16 bf16 topk:0.2 topk:count=3 randk:0.3 randk:0.3:unbiased quant:1 \
                       quant:3 quant:8 quant:17:stochastic quant:32 powersgd:1";

pub(crate) fn parse(bytes: &[u8]) {
    let label = bytes.get(3).and_then(|&len| bytes.get(4..4 + usize::from(len)));
    let label = String::from_utf8_lossy(label.unwrap_or_default());
    let (dtype, method) = label.split_once(' ').unwrap_or_default();
    let method = method.parse().unwrap_or_default();
    let payload = [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat();
    match dtype {
        "f16" => decode::<f16>(method, &payload),
        "bf16" => decode::<bf16>(method, &payload),
        "f64" => decode::<f64>(method, &payload),
        _ => decode::<f32>(method, &payload),
    }
}

/// A payload that is accepted sets every value, whatever was there before.
fn decode<T: Float>(method: Compression, payload: &[u8]) {
    let codec = PayloadCodec::<T>::new(method);
    let Ok(tensor) = codec.decompress(payload, MAX_ELEMENTS) else { return };
    let first = tensor.as_slice::<T>().unwrap();
    let mut second = vec![T::from_wide(Real::of(7.0)); first.len()];
    codec.decompress_into(payload, tensor.shape(), &mut second).unwrap();
    let same = |a: f64, b: f64| a == b || a.is_nan() && b.is_nan();
    assert!(
        first.iter().zip(&second).all(|(a, b)| same(a.to_wide().as_f64(), b.to_wide().as_f64()))
    );
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    fn of_type<T: Float>() -> Vec<Vec<u8>> {
        let values = Vec::from_iter((0..20).map(|at| T::from_wide(Real::of(f64::from(at).sin()))));
        let seed = |method: &str| {
            let (codec, mut payload) =
                (PayloadCodec::new(method.parse::<Compression>().unwrap()), vec![]);
            codec.compress(&[4, 5], &values, 1, &mut payload).unwrap();
            payload[..payload.len() - 4].to_vec()
        };
        METHODS.split(' ').map(seed).collect()
    }
    [of_type::<f32>(), of_type::<f64>(), of_type::<f16>(), of_type::<bf16>()].concat()
}
