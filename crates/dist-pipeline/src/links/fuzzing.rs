//! How `cargo xtask fuzz` reaches the header of a tensor. No user's build has this module.
#![cfg_attr(not(fuzzing), allow(unreachable_pub))]

use dist_core::{BufferPool, DType, Tensor, element_count};

use super::frame::{Body, Header};

/// A sound header may announce 64 GiB, which is no finding.
const MAX_ELEMENTS: usize = 1 << 16;

/// An input is a header, and then the start of its body. What is accepted can be sent on.
pub fn header(bytes: &[u8]) {
    let Some((header, rest)) = bytes.split_at_checked(size_of::<Header>()) else { return };
    let (header, pool): (Header, _) = (bytemuck::pod_read_unaligned(header), BufferPool::default());
    let (Ok(count), Ok((dtype, shape))) = (header.tensors(0), header.tensor()) else { return };
    if element_count(&shape).unwrap() > MAX_ELEMENTS {
        return;
    }
    let mut body = Body::after(&header, &pool).unwrap();
    body.as_mut().fill(0);
    body.as_mut().iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
    match body.into_tensor(&pool) {
        Ok(tensor) => {
            let again = Header::new(0, count, Some(&tensor)).unwrap();
            assert_eq!(again.tensor().unwrap(), (dtype, shape));
        }
        Err(_) => assert_eq!(dtype, DType::Bool),
    }
}

/// Sound inputs.
pub fn header_seeds() -> Vec<Vec<u8>> {
    let pool = BufferPool::default();
    let seed = |tensor: dist_core::Result<Tensor>| {
        let tensor = tensor.unwrap();
        [Header::new(0, 1, Some(&tensor)).unwrap().as_mut(), tensor.as_bytes()].concat()
    };
    vec![
        seed(Tensor::from_slice(&pool, &[2, 1], &[true, false])),
        seed(Tensor::from_slice(&pool, &[], &[1.5f32])),
        seed(Tensor::from_slice::<u64>(&pool, &[3, 0, 2], &[])),
    ]
}

#[test]
fn every_seed_is_survived_with_any_one_byte_inverted() {
    for mut seed in header_seeds() {
        for at in 0..seed.len() {
            seed[at] = !seed[at];
            header(&seed);
            seed[at] = !seed[at];
        }
    }
}
