//! Attention, a block of queries at a time. The backward pass computes the probabilities again, so
//! no memory grows with the square of the length.
//!
//! A *group* is one sample's head of keys and values, with the heads of queries that share it.

use candle_core::Result;
use dist_core::kernels::{add, vectorize};
use rayon::prelude::*;

use super::math::{softmax, softmax_backward};
use super::operation::{Backward, Gradients, Kernel};
use super::product::{matrix, product};

/// The queries of a block.
const BLOCK: usize = 64;

/// What is added to the scores.
pub(crate) struct Mask {
    pub(crate) values: Vec<f32>,
    /// For the sample, the head and the query; 0 where the mask is broadcast. Keys are adjacent.
    pub(crate) strides: [usize; 3],
}

/// Takes queries `[batch, heads, queries, width]`, keys `[batch, key heads, keys, width]` and
/// values `[batch, key heads, keys, value width]`.
pub(crate) struct Attention {
    pub(crate) heads: usize,
    pub(crate) heads_per_group: usize,
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) width: usize,
    pub(crate) value_width: usize,
    pub(crate) scale: f32,
    /// It needs at least as many keys as queries, which stand at the last positions.
    pub(crate) is_causal: bool,
    pub(crate) mask: Option<Mask>,
}

/// Some consecutive queries of one head, and what they see.
struct Block<'a> {
    /// Counted over the whole batch.
    head: usize,
    first_query: usize,
    queries: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    /// How many keys its last query sees.
    seen: usize,
}

impl Attention {
    fn seen_by(&self, query: usize) -> usize {
        if self.is_causal { self.keys - self.queries + query + 1 } else { self.keys }
    }

    fn block<'a>(&self, inputs: &[&'a [f32]], head: usize, index: usize) -> Block<'a> {
        let first_query = index * BLOCK;
        let len = BLOCK.min(self.queries - first_query);
        let seen = self.seen_by(first_query + len - 1);
        let first_row = head * self.queries + first_query;
        let first_key = head / self.heads_per_group * self.keys;
        Block {
            head,
            first_query,
            queries: &inputs[0][first_row * self.width..][..len * self.width],
            keys: &inputs[1][first_key * self.width..][..seen * self.width],
            values: &inputs[2][first_key * self.value_width..][..seen * self.value_width],
            seen,
        }
    }

    /// A row for each query, and a column for each key that the block sees.
    fn probabilities(&self, block: &Block<'_>) -> Result<Vec<f32>> {
        let queries = matrix(block.queries, self.width)?;
        let mut scores = vec![0.0; queries.nrows() * block.seen];
        product(queries, matrix(block.keys, self.width)?.t(), &mut scores)?;
        vectorize(
            #[inline(always)]
            || {
                for (row, query) in scores.chunks_mut(block.seen).zip(block.first_query..) {
                    let (row, future) = row.split_at_mut(self.seen_by(query));
                    future.fill(0.0);
                    row.iter_mut().for_each(|score| *score *= self.scale);
                    if let Some(Mask { values, strides }) = &self.mask {
                        let start = block.head / self.heads * strides[0]
                            + block.head % self.heads * strides[1]
                            + query * strides[2];
                        add(row, &values[start..][..row.len()]);
                    }
                    softmax(row);
                }
            },
        );
        Ok(scores)
    }

    /// Overwrites the gradient of the block's queries, and adds to those of its keys and values.
    fn differentiate(
        &self,
        block: &Block<'_>,
        gradient: &[f32],
        [of_queries, of_keys, of_values]: [&mut [f32]; 3],
    ) -> Result<()> {
        let gradient = matrix(gradient, self.value_width)?;
        let probabilities = self.probabilities(block)?;
        let mut of_scores = vec![0.0; probabilities.len()];
        product(gradient, matrix(block.values, self.value_width)?.t(), &mut of_scores)?;
        vectorize(
            #[inline(always)]
            || {
                let rows = probabilities.chunks(block.seen).zip(of_scores.chunks_mut(block.seen));
                for (probabilities, gradient) in rows {
                    softmax_backward(probabilities, gradient, self.scale);
                }
            },
        );
        let of_scores = matrix(&of_scores, block.seen)?;
        product(of_scores, matrix(block.keys, self.width)?, of_queries)?;

        let mut term = vec![0.0; block.keys.len()];
        product(of_scores.t(), matrix(block.queries, self.width)?, &mut term)?;
        add(&mut of_keys[..term.len()], &term);
        term.resize(block.values.len(), 0.0);
        product(matrix(&probabilities, block.seen)?.t(), gradient, &mut term)?;
        add(&mut of_values[..term.len()], &term);
        Ok(())
    }
}

impl Kernel for Attention {
    fn forward(&self, inputs: &[&[f32]], output: &mut [f32]) -> Result<()> {
        let heads = output.par_chunks_mut(self.queries * self.value_width).enumerate();
        heads.try_for_each(|(head, output)| {
            output.chunks_mut(BLOCK * self.value_width).enumerate().try_for_each(
                |(index, output)| {
                    let block = self.block(inputs, head, index);
                    let probabilities = self.probabilities(&block)?;
                    let values = matrix(block.values, self.value_width)?;
                    product(matrix(&probabilities, block.seen)?, values, output)
                },
            )
        })
    }

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients> {
        let [mut of_queries, mut of_keys, mut of_values] =
            [0, 1, 2].map(|input| vec![0.0; pass.inputs[input].len()]);
        // One thread has a whole group, so its heads add to the keys' gradient in order.
        let groups = (
            of_queries.par_chunks_mut(self.heads_per_group * self.queries * self.width),
            of_keys.par_chunks_mut(self.keys * self.width),
            of_values.par_chunks_mut(self.keys * self.value_width),
        );
        let groups = groups.into_par_iter().enumerate();
        groups.try_for_each(|(group, (of_queries, of_keys, of_values))| -> Result<()> {
            let heads = of_queries.chunks_mut(self.queries * self.width);
            for (of_queries, head) in heads.zip(group * self.heads_per_group..) {
                let head_len = self.queries * self.value_width;
                let gradient = &pass.gradient[head * head_len..][..head_len];
                let gradients = gradient.chunks(BLOCK * self.value_width);
                let blocks = gradients.zip(of_queries.chunks_mut(BLOCK * self.width));
                for (index, (gradient, of_queries)) in blocks.enumerate() {
                    let block = self.block(pass.inputs, head, index);
                    self.differentiate(&block, gradient, [of_queries, of_keys, of_values])?;
                }
            }
            Ok(())
        })?;
        Ok(vec![Some(of_queries), Some(of_keys), Some(of_values)])
    }
}
