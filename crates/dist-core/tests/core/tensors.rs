use dist_core::ndarray::{Array, s};
use dist_core::{BufferPool, Element, Stash, Tensor};

#[test]
fn views_of_any_strides_copy_in_logical_order() {
    let array = Array::from_iter(0..24i16).into_shape_with_order((2, 3, 4)).unwrap();
    let view = array.slice(s![.., ..;-1, ..;2]).reversed_axes();
    let tensor = Tensor::from_array(&BufferPool::default(), view).unwrap();
    assert_eq!(tensor.as_slice::<i16>().unwrap(), view.iter().copied().collect::<Vec<_>>());
    assert_eq!(tensor.view::<i16>().unwrap(), view.into_dyn());
}

#[test]
fn scalars_and_empty_shapes_are_tensors() {
    let pool = BufferPool::default();
    assert_eq!(Tensor::from_slice(&pool, &[], &[5u64]).unwrap().view::<u64>().unwrap().sum(), 5);
    assert_eq!(
        Tensor::zeros::<f32>(&pool, &[2, 0, 3]).unwrap().view::<f32>().unwrap().shape(),
        [2, 0, 3]
    );
}

#[test]
fn a_reused_buffer_never_yields_an_invalid_bool() {
    let pool = BufferPool::default();
    drop(Tensor::from_slice(&pool, &[4], &[9u8; 4]));
    assert_eq!(
        Tensor::scratch::<bool>(&pool, &[4]).unwrap().as_slice::<bool>().unwrap(),
        [false; 4]
    );
    let filled = bool::fill_bytes(&mut [false], |bytes| {
        bytes[0] = 2;
        Ok(())
    });
    assert!(filled.is_err());
}

#[test]
fn wrong_types_and_shapes_are_errors() {
    let pool = BufferPool::default();
    let tensor = Tensor::zeros::<u32>(&pool, &[2, 3]).unwrap();
    let error = tensor.as_slice::<f32>().unwrap_err().to_string();
    assert_eq!(error, "element type of a tensor of shape [2, 3]: expected f32, got u32");
    assert!(tensor.reshape(&[7]).is_err());
    assert!(Tensor::from_slice(&pool, &[3], &[1u8]).is_err());
    assert!(Tensor::zeros::<f32>(&pool, &[usize::MAX, 2]).is_err());
}

#[test]
fn a_stash_shows_only_its_activations_and_checks_what_is_popped() {
    let tensor = |len| Tensor::zeros::<f32>(&BufferPool::default(), &[len]).unwrap();
    let (mut outer, mut inner) = (Stash::new(), Stash::new());
    inner.push(tensor(1));
    inner.push_exact(tensor(2));
    outer.push_nested(inner);
    outer.push(tensor(4));
    outer.push_value("shape");
    let mut seen = Vec::new();
    let visited = outer.visit_activations(&mut |tensor| {
        seen.push(tensor.len());
        Ok(())
    });
    visited.unwrap();
    assert_eq!((seen, outer.bytes()), (vec![1, 4], 28));
    assert_eq!(outer.pop_value::<&str>().unwrap(), "shape");
    assert!(outer.pop_nested().unwrap_err().to_string().ends_with("a nested stash, got a tensor"));
}
