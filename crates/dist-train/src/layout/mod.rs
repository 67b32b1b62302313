//! Where a rank keeps each weight and gradient.
//!
//! A *flat* is a run of one block's parameters laid end to end, as FSDP's flat parameter. It is the
//! unit that ranks reduce and gather, and each rank of the data group has one *shard* of it. A tied
//! parameter is a flat by itself, so that it is cut alike wherever it is used, and so is one whose
//! update rule needs it whole. A *use* is one block's gradient for one flat: a tied flat has
//! several.

mod flat;
mod parameter;

use std::collections::BTreeMap;
use std::ops::Range;

use dist_core::{DType, Error, Real, Result};

pub(crate) use self::flat::{Flat, NORM_RUN};
pub(crate) use self::parameter::{Parameter, parameter_error, read_real};
use crate::agreement::{Description, same_everywhere};
use crate::block::{Declaration, Holding};
use crate::mesh::Mesh;

/// The overlap of a parameter with a range of its flat.
pub(crate) struct Part<'a> {
    /// The parameter's number in the whole model.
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
    pub(crate) block: usize,
    pub(crate) flat: usize,
}

/// One declared parameter of a block.
#[derive(Debug)]
pub(crate) struct Slot {
    /// Its number in the whole model.
    pub(crate) parameter: usize,
    /// `None` for a frozen parameter that is the block's alone.
    pub(crate) flat: Option<usize>,
    /// Where it lies in that flat.
    pub(crate) range: Range<usize>,
    /// Which of the block's uses takes its gradient, if it is trained.
    pub(crate) gradient: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct BlockLayout {
    pub(crate) pipeline_rank: usize,
    pub(crate) holding: Holding,
    pub(crate) splits_backward: bool,
    pub(crate) is_recomputed: bool,
    /// Empty unless this rank runs the block.
    pub(crate) slots: Vec<Slot>,
    pub(crate) uses: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Layout {
    /// Those of the whole model, in name order.
    pub(crate) parameters: Vec<Parameter>,
    /// Those of the whole model.
    pub(crate) blocks: Vec<BlockLayout>,
    /// Those of this rank's blocks.
    pub(crate) flats: Vec<Flat>,
    /// By ascending block.
    pub(crate) uses: Vec<Use>,
    /// The first block that has a parameter to train. The backward pass ends there.
    pub(crate) first_trained: usize,
    pipeline_rank: usize,
    tensor_rank: usize,
}

impl Layout {
    /// Collective: lays out what the blocks declare, once all ranks are known to have one model.
    /// `block_ranks` has the pipeline rank of each.
    pub(crate) fn new<T: Real>(
        mesh: &Mesh,
        declared: &[Declaration],
        block_ranks: &[usize],
    ) -> Result<Self> {
        let parameters = collect::<T>(mesh, declared)?;
        same_everywhere(&mesh.world, "models", &describe::<T>(&parameters, block_ranks))?;
        let trained = parameters.iter().filter(|parameter| parameter.is_trained());
        let Some(first_trained) = trained.map(|parameter| parameter.blocks[0]).min() else {
            return Err(Error::invalid("the model", "it has no parameter to train"));
        };
        let mut layout = Self {
            parameters,
            blocks: Vec::new(),
            flats: Vec::new(),
            uses: Vec::new(),
            first_trained,
            pipeline_rank: mesh.pipeline.rank(),
            tensor_rank: mesh.tensor.rank(),
        };
        let mut tied_flats = BTreeMap::new();
        for (declaration, &rank) in declared.iter().zip(block_ranks) {
            layout.add_block(
                declaration,
                rank,
                mesh.config.bucket_elements::<T>(),
                &mut tied_flats,
            );
        }
        let owners = layout.owners_of_whole_tensors(mesh.owners());
        for flat in &mut layout.flats {
            flat.cut_into_shards(mesh, owners.get(&flat.members[0].parameter).copied());
        }
        Ok(layout)
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.parameters.binary_search_by(|parameter| parameter.name().cmp(name)).ok()
    }

    /// A flat grows to at most `limit` elements, unless it is one parameter. `tied_flats` has the
    /// flat of each tied parameter met so far.
    fn add_block(
        &mut self,
        declaration: &Declaration,
        pipeline_rank: usize,
        limit: usize,
        tied_flats: &mut BTreeMap<usize, usize>,
    ) {
        let first_use = self.uses.len();
        let specs = declaration.parameters.iter().filter(|_| pipeline_rank == self.pipeline_rank);
        let indices: Vec<_> = specs.filter_map(|spec| self.find(&spec.name)).collect();
        // The flats that a later parameter may join, if it is as trained or frozen and of their type.
        let mut open: Vec<((bool, DType), usize)> = Vec::new();
        let mut slots = Vec::new();
        for index in indices {
            let parameter = &self.parameters[index];
            if !parameter.is_trained() && !parameter.is_held {
                slots.push(Slot { parameter: index, flat: None, range: 0..0, gradient: None });
                continue;
            }
            let kind = (parameter.is_trained(), parameter.dtype);
            let stands_alone = parameter.is_tied() || parameter.is_updated_whole();
            let joined = open.iter().rfind(|(other, _)| *other == kind).map(|&(_, flat)| flat);
            let joined = joined
                .filter(|&flat| !stands_alone && self.flats[flat].len + parameter.len <= limit);
            let flat = joined.or(tied_flats.get(&index).copied()).unwrap_or_else(|| {
                self.flats.push(Flat::empty(parameter.dtype, parameter.is_held));
                self.flats.len() - 1
            });
            if parameter.is_tied() {
                tied_flats.insert(index, flat);
            } else if joined.is_none() && !stands_alone {
                open.push((kind, flat));
            }
            if joined.is_none() && parameter.is_trained() {
                self.flats[flat].uses.push(self.uses.len());
                self.uses.push(Use { block: self.blocks.len(), flat });
            }
            let gradient = self.flats[flat].uses.last().map(|used| used - first_use);
            let range = self.flats[flat].place(index, parameter.len);
            slots.push(Slot { parameter: index, flat: Some(flat), range, gradient });
        }
        let Declaration { holding, splits_backward, is_recomputed, .. } = *declaration;
        let uses = first_use..self.uses.len();
        self.blocks.push(BlockLayout {
            pipeline_rank,
            holding,
            splits_backward,
            is_recomputed,
            slots,
            uses,
        });
    }

    /// Deals the parameters that are updated whole out to `owners`, the largest first, each to the
    /// one that has least so far. It covers all stages, so that they agree on a tied parameter.
    fn owners_of_whole_tensors(&self, owners: Range<usize>) -> BTreeMap<usize, usize> {
        let parameters = self.parameters.iter().enumerate();
        let mut whole: Vec<_> =
            parameters.filter(|(_, parameter)| parameter.is_updated_whole()).collect();
        whole.sort_by_key(|(_, parameter)| std::cmp::Reverse(parameter.len));
        let mut loads = BTreeMap::new();
        let deal = |(index, parameter): (usize, &Parameter)| {
            let stage = self.blocks[parameter.blocks[0]].pipeline_rank;
            let least = owners.clone().min_by_key(|&owner| loads.get(&(stage, owner)).copied());
            let owner = least.unwrap_or(owners.start);
            *loads.entry((stage, owner)).or_insert(0) += parameter.len;
            (index, owner)
        };
        whole.into_iter().map(deal).collect()
    }

    pub(crate) fn flat_of(&self, used: usize) -> &Flat {
        &self.flats[self.uses[used].flat]
    }

    /// The flats that have a gradient, each with its number.
    pub(crate) fn trained_flats(&self) -> impl Iterator<Item = (usize, &Flat)> + Clone {
        self.flats.iter().enumerate().filter(|(_, flat)| flat.is_trained())
    }

    /// Which of `parameter`'s declarations in the whole model a use is.
    #[cfg(feature = "compress")]
    pub(crate) fn declaration(&self, used: usize, parameter: &Parameter) -> usize {
        let block = self.uses[used].block;
        let uses = self.flat_of(used).uses.iter();
        let earlier_here = uses.filter(|&&other| other < used && self.uses[other].block == block);
        parameter.blocks.partition_point(|&other| other < block) + earlier_here.count()
    }

    /// Every member's overlap with `range` of `flat`, the empty ones too.
    pub(crate) fn parts<'a>(
        &'a self,
        flat: &'a Flat,
        range: &Range<usize>,
    ) -> impl Iterator<Item = Part<'a>> + use<'a> {
        let Range { start, end } = *range;
        flat.members.iter().map(move |member| {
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

    /// Whether this rank speaks for its shard of `parameter`. Over the whole job, exactly one rank
    /// does for each logical element.
    pub(crate) fn speaks_for(&self, parameter: &Parameter) -> bool {
        self.runs(parameter.blocks[0]) && (self.tensor_rank == 0 || parameter.spec.split.is_some())
    }

    /// Whether one of this rank's stages has the block.
    pub(crate) fn runs(&self, block: usize) -> bool {
        self.blocks[block].pipeline_rank == self.pipeline_rank
    }
}

/// The model's parameters in name order, each once.
fn collect<T: Real>(mesh: &Mesh, declared: &[Declaration]) -> Result<Vec<Parameter>> {
    let mut by_name = BTreeMap::<&str, Parameter>::new();
    for (block, Declaration { parameters, holding, .. }) in declared.iter().enumerate() {
        for spec in parameters {
            let parameter = by_name.entry(&spec.name).or_insert(Parameter::new::<T>(spec, mesh)?);
            let what = format_args!("tied parameter `{}` in block {block}", spec.name);
            Error::expect_equal(what, &parameter.spec, spec)?;
            parameter.blocks.push(block);
            parameter.is_held |= match holding {
                Holding::Borrowed | Holding::Copied => true,
                Holding::CopiedIfTrained => parameter.is_trained(),
                Holding::Owned => false,
            };
        }
    }
    mesh.config.check_patterns(&Vec::from_iter(by_name.keys().copied()))?;
    Ok(by_name.into_values().collect())
}

fn describe<T: Real>(parameters: &[Parameter], block_ranks: &[usize]) -> Description {
    let describe = |Parameter { spec, settings, blocks, .. }: &Parameter| {
        let axis = spec.split.map(|split| split.axis);
        let split = axis.map_or(String::new(), |axis| format!(", split along axis {axis}"));
        let training = format!("{:?}, {}", settings.role, settings.rule.name());
        (
            spec.name.clone(),
            format!("{}{:?} ({training}, in blocks {blocks:?}{split})", T::DTYPE, spec.shape),
        )
    };
    let ranks = ("the blocks' ranks".into(), format!("{block_ranks:?}"));
    parameters.iter().map(describe).chain([ranks]).collect()
}
