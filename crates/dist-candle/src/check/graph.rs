//! What can be learnt from the nodes of candle's graph, which tell neither their operation nor
//! their inputs. `nodes` always has each one after those that it is computed from.

use std::collections::HashSet;

use candle_core::{Result, Tensor, TensorId};

/// The variables among `nodes`, in the order in which the forward pass used them.
pub(super) fn variables_by_use(nodes: &[&Tensor]) -> Vec<TensorId> {
    // An id counts the tensors made before it, and shows that number only when it is printed.
    let birth = |node: &Tensor| {
        let digits = format!("{:?}", node.id()).replace(|it: char| !it.is_ascii_digit(), "");
        digits.parse::<u64>().ok()
    };
    let mut uses = Vec::new();
    for run in nodes.split_inclusive(|node| !node.is_variable()) {
        // The node that follows some variables is the first that was computed from them.
        let time = run.last().and_then(|node| birth(node));
        uses.extend(run.iter().filter(|node| node.is_variable()).map(|node| (time, node.id())));
    }
    uses.sort_by_key(|&(time, _)| time);
    uses.into_iter().map(|(_, id)| id).collect()
}

/// The nodes that lead into candle's `max_pool2d`. Its gradient is too small by the area of its
/// window, so every convolutional network would fail the check, though nothing is cut.
pub(super) fn before_max_pool(nodes: &[&Tensor]) -> Result<HashSet<TensorId>> {
    let images = Vec::from_iter(nodes.iter().filter(|node| node.rank() == 4));
    let mut found = HashSet::new();
    for (index, node) in images.iter().enumerate().rev() {
        if found.contains(&node.id()) || node.is_variable() {
            continue;
        }
        // A guess at the node's input and operation can be tested.
        let earlier = images[..index].iter().rev();
        for (input, window) in earlier.filter_map(|it| Some((it, window(it, node)?))).take(2) {
            let is_equal = input.detach().max_pool2d(window)?.eq(&node.detach())?;
            if is_equal.min_all()?.to_scalar::<u8>()? == 0 {
                continue;
            }
            // Our own pooling gives the same values, but in several operations.
            let before = input.sorted_nodes();
            if node.sorted_nodes().len() == before.len() + 1 {
                found.extend(before.into_iter().map(Tensor::id));
            }
        }
    }
    Ok(found)
}

/// The window with which `input` could be pooled into the shape of `output`.
fn window(input: &Tensor, output: &Tensor) -> Option<(usize, usize)> {
    let side = |axis: usize| {
        let side = input.dims()[axis].checked_div(output.dims()[axis])?;
        (input.dims()[axis].checked_div(side)? == output.dims()[axis]).then_some(side)
    };
    let window = (side(2)?, side(3)?);
    let is_alike = input.dims()[..2] == output.dims()[..2] && input.dtype() == output.dtype();
    // The maximum along one whole axis, which a softmax takes, has the right gradient.
    let is_one_axis = [(1, input.dims()[3]), (input.dims()[2], 1), (1, 1)].contains(&window);
    (is_alike && output.elem_count() > 0 && !is_one_axis).then_some(window)
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    #[test]
    fn only_what_precedes_candles_own_pooling_is_spared() {
        let values = Tensor::arange(0f32, 32.0, &Device::Cpu).unwrap();
        let weight = Var::from_tensor(&values.reshape((1, 2, 4, 4)).unwrap()).unwrap();
        let image = weight.sqr().unwrap();
        let spares_weight = |pooled: Result<Tensor>| {
            let total = pooled.unwrap().relu().unwrap().sum_all().unwrap();
            let mut nodes = total.sorted_nodes();
            nodes.reverse();
            before_max_pool(&nodes).unwrap().contains(&weight.id())
        };
        assert!(spares_weight(image.max_pool2d(2)));
        assert!(!spares_weight(crate::nn::ops::max_pool2d(&image, 2)));
    }
}
