use dist_compress::{Call, Compression, Compressor, Estimate, Keep, Rounding};
use dist_core::ndarray::{Array, s};
use dist_core::{BufferPool, Float, element_count, f16};
use proptest::prelude::*;

use crate::{SETTINGS, codec, for_each_float, normal, payload, round_trip, seeded};

fn refusal(setting: &str, payload: &[u8]) -> String {
    codec::<f32>(setting).decompress(payload, 1_000).unwrap_err().to_string()
}

/// `content` with a correct checksum, as only a forger or a faulty encoder would send it.
fn sealed(mut content: Vec<u8>) -> Vec<u8> {
    content.extend(crc32fast::hash(&content).to_le_bytes());
    content
}

#[test]
fn every_method_restores_the_type_and_shape() {
    fn check<T: Float>(setting: &str, shape: &[usize]) {
        let values = normal::<T>(0, element_count(shape).unwrap());
        let payload = payload(setting, shape, &values, 3);
        let tensor = codec::<T>(setting).decompress(&payload, values.len()).unwrap();
        assert_eq!((tensor.dtype(), tensor.shape()), (T::DTYPE, shape));
        assert_eq!(tensor.as_slice::<T>().unwrap(), round_trip(setting, shape, &values, 3));
    }
    for setting in SETTINGS {
        for shape in [&[][..], &[0], &[2, 0, 3], &[1], &[257], &[130, 3, 5]] {
            for_each_float!(check(setting, shape));
        }
    }
}

#[test]
fn a_strided_view_compresses_as_its_copy_does() {
    let array = Array::from_shape_vec((6, 8), normal::<f32>(0, 48)).unwrap();
    for view in [array.view(), array.t(), array.slice(s![..;-2, 1..])] {
        let (copy, mut bytes): (Vec<f32>, _) = (view.iter().copied().collect(), Vec::new());
        codec("topk:0.1").compress_array(view, 0, &mut bytes).unwrap();
        assert_eq!(bytes, payload("topk:0.1", view.shape(), &copy, 0));
    }
}

#[test]
fn the_wire_form_is_stable() {
    let mut content = b"DZ\x01\x10f16 topk:count=2\x01\xc8\x01\x07\0\0\0\0\0\0\0".to_vec();
    content.extend([1, 0x00, 0x3c, 0xc5, 0x01, 0x00, 0xbc]);
    let mut values = [f16::ZERO; 200];
    (values[1], values[199]) = (f16::ONE, f16::NEG_ONE);
    assert_eq!(payload("topk:count=2", &[200], &values, 7), sealed(content));
}

#[test]
fn every_cut_and_every_flipped_bit_is_refused() {
    for setting in SETTINGS {
        let (codec, sound) = (codec::<f32>(setting), payload(setting, &[6, 7], &[0.5f32; 42], 0));
        assert!((0..sound.len()).all(|len| codec.decompress(&sound[..len], 42).is_err()));
        for bit in 0..8 * sound.len() {
            let mut flipped = sound.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(codec.decompress(&flipped, 42).is_err(), "{setting}, bit {bit}");
        }
    }
}

#[test]
fn a_payload_of_another_method_type_shape_or_size_is_refused() {
    let sound = payload("quant:8", &[2, 3], &[1.0f32; 6], 0);
    assert!(refusal("quant:4", &sound).ends_with(r#"expected "f32 quant:4", got "f32 quant:8""#));
    assert!(refusal("quant:8", &payload("quant:8", &[], &[1.0f64], 0)).contains("f64 quant:8"));
    assert!(refusal("quant:8", b"PK\x03\x04 an archive").contains("does not begin as a payload"));
    let reshaped = codec::<f32>("quant:8").decompress_into(&sound, &[3, 2], &mut [0.0; 6]);
    assert!(reshaped.unwrap_err().to_string().ends_with("expected [3, 2], got [2, 3]"));
    assert!(codec("none").compress(&[2, 3], &[1.0f32; 5], 0, &mut Vec::new()).is_err());
    assert!(codec("none").compress(&[1; 33], &[1.0f32], 0, &mut Vec::new()).is_err());
}

#[test]
fn a_shape_that_lies_is_refused_before_any_allocation() {
    let claiming = |shape: &[u8]| {
        let content = [b"DZ\x01\x10f32 topk:count=1", shape, &[0; 8], &[0; 5]].concat();
        refusal("topk:count=1", &sealed(content))
    };
    let terabyte = [0x80, 0x80, 0x80, 0x80, 0x80, 0x20];
    assert!(claiming(&[&[1], &terabyte[..]].concat()).contains("at most 1000, got 1099511627776"));
    assert!(claiming(&[&[2], &terabyte[..], &terabyte].concat()).contains("too many elements"));
    assert!(claiming(&[&[1][..], &[0xff; 10]].concat()).contains("too large"));
    assert!(claiming(&[200]).contains("200 axes"));
}

#[test]
fn a_body_that_no_encoder_writes_is_refused() {
    let buffers = BufferPool::default();
    let refused = |setting: &str, body: &[&[u8]], reason: &str| {
        let compression: Compression = setting.parse().unwrap();
        let call = Call::new(&[2], 0, &buffers);
        let error = compression.decode(&call, &body.concat(), &mut [0f32; 2]).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    };
    let one = &1f32.to_le_bytes();
    refused("topk:count=1", &[&[2], one], "an index lies outside");
    refused("topk:count=2", &[&[1], one, &[0], one], "an index lies outside");
    refused("topk:count=2", &[&[0], one], "ends too soon");
    refused("randk:count=1", &[one, one], "4 bytes follow its end");
    refused("quant:8", &[one, &[0, 255]], "beyond the last level");
    refused("quant:8", &[&(-1f32).to_le_bytes(), &[0, 0]], "scale is -1");
}

#[test]
fn a_setting_prints_as_it_parses() {
    for setting in SETTINGS.into_iter().chain(["topk:1", "topk:1e-300"]) {
        let compression: Compression = setting.to_uppercase().parse().unwrap();
        assert_eq!(compression.to_string(), setting);
        assert_eq!(serde_json::to_value(compression).unwrap(), setting);
        assert_eq!(serde_json::from_value::<Compression>(setting.into()).unwrap(), compression);
    }
    let parsed = |text: &str| text.parse::<Compression>().unwrap();
    assert_eq!(Compression::default(), parsed("none"));
    let random = Compression::random_k(Keep::Count(3), Estimate::Unbiased).unwrap();
    assert_eq!(random, parsed("randk:count=3:unbiased"));
    assert_eq!(Compression::quantize(8, Rounding::Nearest).unwrap(), parsed("quant:8"));
}

#[test]
fn a_bad_setting_says_what_is_allowed() {
    let refused = |settings: &[&str], reason: &str| {
        for setting in settings {
            let error = setting.parse::<Compression>().unwrap_err().to_string();
            assert!(error.contains(reason), "{setting}: {error}");
            assert!(serde_json::from_value::<Compression>((*setting).into()).is_err());
        }
    };
    refused(&["topk:0", "topk:1.5", "randk:-1", "topk:nan", "topk:inf"], "above 0 and at most 1");
    refused(&["topk:count=0", "powersgd:0"], "at least 1");
    refused(&["quant:0", "quant:33"], "1 to 32");
    refused(&["", "zip", "topk", "topk:", "f16:1", "quant:8.5", "quant:8:up"], "topk:RATIO");
}

proptest! {
    #![proptest_config(seeded(3_000))]

    #[test]
    fn damage_behind_a_correct_checksum_never_panics(
        setting in prop::sample::select(&SETTINGS[..]),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        growth in -6isize..6,
    ) {
        let mut content = payload(setting, &[9, 30], &normal::<f32>(0, 270), 0);
        content.resize((content.len() - 4).saturating_add_signed(growth), 0);
        for (place, byte) in &edits {
            // Half of the edits fall on the header, which is short.
            let reach = if byte % 2 == 0 { content.len().min(40) } else { content.len() };
            content[place.index(reach)] = byte / 2 + (byte & 2) * 64;
        }
        let decoded = codec::<f32>(setting).decompress(&sealed(content), 10_000);
        if edits.is_empty() {
            prop_assert_eq!(decoded.is_ok(), growth == 0);
        }
    }
}
