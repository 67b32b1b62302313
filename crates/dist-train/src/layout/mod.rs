//! Where a rank keeps each weight and gradient.
//!
//! A *segment* is a flat run of one layer's parameters, and the unit that ranks share out, reduce
//! and gather. A tied parameter is a segment by itself, so that it is cut alike wherever it is used.
//! A *use* is one layer's gradient for one segment: a tied segment has several.

mod parameter;

use std::collections::BTreeMap;
use std::ops::Range;

use dist_core::{Error, ParameterSpec, Result};

pub(crate) use self::parameter::Parameter;
use crate::Mesh;
use crate::agreement::{Description, same_everywhere};

/// Elements per partial sum of the gradient's norm, counted from the start of each parameter.
/// Shares are cut only between blocks, so that each block has the same sum on any layout.
pub(crate) const NORM_BLOCK: usize = 1024;

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) parameter: usize,
    /// Where it lies in its segment.
    pub(crate) range: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) members: Vec<Member>,
    pub(crate) len: usize,
    /// The length of each share, by rank of the data group.
    pub(crate) shares: Vec<usize>,
    /// This rank's share.
    pub(crate) own: Range<usize>,
    /// What this rank updates: its share, or everything.
    pub(crate) updated: Range<usize>,
    /// Its uses on this rank, by ascending layer; none if it is frozen. The first gets their sum.
    pub(crate) uses: Vec<usize>,
}

/// The overlap of a parameter with a range of its segment.
pub(crate) struct Part<'a> {
    pub(crate) index: usize,
    pub(crate) parameter: &'a Parameter,
    /// The overlap, counted from the start of the parameter.
    pub(crate) of_parameter: Range<usize>,
    /// The overlap, counted from the start of the range.
    pub(crate) of_range: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Use {
    #[cfg_attr(not(feature = "compress"), expect(dead_code))]
    pub(crate) layer: usize,
    pub(crate) segment: usize,
}

/// One declared parameter of a layer.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) segment: usize,
    pub(crate) range: Range<usize>,
    /// Which of the layer's uses takes its gradient, if any.
    pub(crate) gradient: Option<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct LayerSlots {
    pub(crate) slots: Vec<Slot>,
    pub(crate) uses: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Layout {
    /// Those of the whole model, in name order.
    pub(crate) parameters: Vec<Parameter>,
    /// The pipeline rank of each layer of the whole model.
    pub(crate) layer_ranks: Vec<usize>,
    /// For each layer of the whole model. Those of other ranks have no slots.
    pub(crate) layers: Vec<LayerSlots>,
    pub(crate) segments: Vec<Segment>,
    /// By ascending layer.
    pub(crate) uses: Vec<Use>,
    pipeline_rank: usize,
    tensor_rank: usize,
}

impl Layout {
    /// Collective: lays out what the layers declare, once all ranks are known to have one model.
    pub(crate) fn new<T>(
        mesh: &Mesh,
        declared: &[Vec<ParameterSpec>],
        layer_ranks: Vec<usize>,
    ) -> Result<Self> {
        let mut layout = Self {
            parameters: collect(mesh, declared)?,
            layer_ranks,
            layers: Vec::new(),
            segments: Vec::new(),
            uses: Vec::new(),
            pipeline_rank: mesh.pipeline.rank(),
            tensor_rank: mesh.tensor.rank(),
        };
        same_everywhere(&mesh.world, "models", &layout.describe::<T>())?;
        let mut homes = BTreeMap::new();
        for (layer, specs) in declared.iter().enumerate() {
            let specs =
                if layout.layer_ranks[layer] == layout.pipeline_rank { &specs[..] } else { &[] };
            layout.add_layer(specs, mesh.config.bucket_elements::<T>(), &mut homes);
        }
        for segment in &mut layout.segments {
            segment.share_out(mesh);
        }
        Ok(layout)
    }

    fn describe<T>(&self) -> Description {
        let entries = self.parameters.iter().map(|Parameter { spec, layers, .. }| {
            let (element, axis) = (std::any::type_name::<T>(), spec.split.map(|split| split.axis));
            let split = axis.map_or(String::new(), |axis| format!(", split along axis {axis}"));
            (
                spec.name.clone(),
                format!("{element}{:?} ({:?}, in layers {layers:?}{split})", spec.shape, spec.role),
            )
        });
        entries.chain([("the layers' ranks".into(), format!("{:?}", self.layer_ranks))]).collect()
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.parameters.binary_search_by(|parameter| parameter.name().cmp(name)).ok()
    }

    /// `homes` gives the segment of each tied parameter met so far.
    fn add_layer(
        &mut self,
        specs: &[ParameterSpec],
        limit: usize,
        homes: &mut BTreeMap<usize, usize>,
    ) {
        let (layer, first_use) = (self.layers.len(), self.uses.len());
        let mut slots = Vec::new();
        // The segments that the next frozen and the next trained parameter may join, with their uses.
        let mut open: [Option<(usize, Option<usize>)>; 2] = [None; 2];
        let indices: Vec<_> = specs.iter().filter_map(|spec| self.find(&spec.name)).collect();
        for index in indices {
            let parameter = &self.parameters[index];
            let (len, tied, trained) = (parameter.len, parameter.is_tied(), parameter.is_trained());
            let open = &mut open[usize::from(trained)];
            let joined =
                open.filter(|&(segment, _)| !tied && self.segments[segment].len + len <= limit);
            let (segment, gradient) = joined.unwrap_or_else(|| {
                let fresh = self.segments.len();
                let segment = if tied { *homes.entry(index).or_insert(fresh) } else { fresh };
                if segment == fresh {
                    self.segments.push(Segment::empty());
                }
                let gradient = trained.then(|| {
                    self.segments[segment].uses.push(self.uses.len());
                    self.uses.push(Use { layer, segment });
                    self.uses.len() - 1 - first_use
                });
                (segment, gradient)
            });
            if !tied {
                *open = Some((segment, gradient));
            }
            slots.push(Slot { segment, range: self.segments[segment].place(index, len), gradient });
        }
        self.layers.push(LayerSlots { slots, uses: first_use..self.uses.len() });
    }

    pub(crate) fn segment_of(&self, used: usize) -> &Segment {
        &self.segments[self.uses[used].segment]
    }

    /// Which of `parameter`'s declarations in the whole model a use is.
    #[cfg(feature = "compress")]
    pub(crate) fn declaration(&self, used: usize, parameter: &Parameter) -> usize {
        let layer = self.uses[used].layer;
        let earlier_here = self
            .segment_of(used)
            .uses
            .iter()
            .filter(|&&other| other < used && self.uses[other].layer == layer);
        parameter.layers.partition_point(|&other| other < layer) + earlier_here.count()
    }

    /// Every member's overlap with `range` of `segment`, the empty ones too.
    pub(crate) fn parts<'a>(
        &'a self,
        segment: &'a Segment,
        range: &Range<usize>,
    ) -> impl Iterator<Item = Part<'a>> + use<'a> {
        let Range { start, end } = *range;
        segment.members.iter().map(move |member| {
            let within = |outer: Range<usize>, inner: &Range<usize>| {
                let clamp = |edge: usize| edge.clamp(outer.start, outer.end) - outer.start;
                clamp(inner.start)..clamp(inner.end)
            };
            Part {
                index: member.parameter,
                parameter: &self.parameters[member.parameter],
                of_parameter: within(member.range.clone(), &(start..end)),
                of_range: within(start..end, &member.range),
            }
        })
    }

    /// Whether this rank speaks for its share of `parameter`. Over the whole job, exactly one rank
    /// does for each logical element.
    pub(crate) fn counts(&self, parameter: &Parameter) -> bool {
        self.layer_ranks[parameter.layers[0]] == self.pipeline_rank
            && (self.tensor_rank == 0 || parameter.spec.split.is_some())
    }
}

/// The model's parameters in name order, each once.
fn collect(mesh: &Mesh, declared: &[Vec<ParameterSpec>]) -> Result<Vec<Parameter>> {
    let mut by_name = BTreeMap::<&str, Parameter>::new();
    for (layer, specs) in declared.iter().enumerate() {
        for spec in specs {
            let fresh = Parameter::new(spec.clone(), (mesh.tensor.rank(), mesh.tensor.size()))?;
            let parameter = by_name.entry(&spec.name).or_insert(fresh);
            let what = format_args!("tied parameter `{}` in layer {layer}", spec.name);
            Error::expect_equal(what, &parameter.spec, spec)?;
            parameter.layers.push(layer);
        }
    }
    if !by_name.values().any(Parameter::is_trained) {
        return Err(Error::invalid("the model", "it has no parameter to train"));
    }
    Ok(by_name.into_values().collect())
}

impl Segment {
    fn empty() -> Self {
        Self {
            members: Vec::new(),
            len: 0,
            shares: Vec::new(),
            own: 0..0,
            updated: 0..0,
            uses: Vec::new(),
        }
    }

    /// Where `parameter` lies, after adding it if it is new here.
    fn place(&mut self, parameter: usize, len: usize) -> Range<usize> {
        if self.members.last().is_none_or(|member| member.parameter != parameter) {
            self.members.push(Member { parameter, range: self.len..self.len + len });
            self.len += len;
        }
        self.len - len..self.len
    }

    fn share_out(&mut self, mesh: &Mesh) {
        let owners = mesh.owners();
        let edge = |rank: usize| {
            let even = self.len * rank.saturating_sub(owners.start) / owners.len();
            let member = self.members.iter().find(|member| member.range.contains(&even));
            member.map_or(self.len, |Member { range, .. }| {
                range.end.min(
                    range.start + (even - range.start + NORM_BLOCK / 2) / NORM_BLOCK * NORM_BLOCK,
                )
            })
        };
        let own = edge(mesh.data.rank())..edge(mesh.data.rank() + 1);
        self.shares = (0..mesh.data.size()).map(|rank| edge(rank + 1) - edge(rank)).collect();
        self.updated = if mesh.config.shards_updates() { own.clone() } else { 0..self.len };
        self.own = own;
    }
}
