use std::collections::BTreeMap;

use dist_core::Layer;

/// The shape of each parameter, by name.
pub(crate) fn shapes(layers: &[Box<dyn Layer>]) -> BTreeMap<String, Vec<usize>> {
    layers.iter().flat_map(|layer| layer.parameters()).map(|spec| (spec.name, spec.shape)).collect()
}
