//! Why the bits stay the same: a sum along one fixed tree does not care who holds which terms.

use dist_core::{RandomKey, Subtree};

const TERMS: usize = 1000;

/// Any rank can draw any term, since it is a function of its index.
fn term(index: usize) -> f32 {
    RandomKey::new(7).named("terms").normal(index as u64) as f32
}

/// Adds nodes, given from left to right, as far up the tree as they go.
fn join(nodes: impl Iterator<Item = (Subtree, f32)>) -> Vec<(Subtree, f32)> {
    let mut stack: Vec<(Subtree, f32)> = Vec::new();
    for (mut node, mut sum) in nodes {
        while let Some(&(left, left_sum)) = stack.last()
            && let Some(parent) = left.join(node, TERMS)
        {
            stack.pop();
            (node, sum) = (parent, left_sum + sum);
        }
        stack.push((node, sum));
    }
    stack
}

fn main() {
    println!("ranks  rank by rank  along the tree");
    for ranks in 1..=5 {
        let shares = (0..ranks).map(|rank| TERMS * rank / ranks..TERMS * (rank + 1) / ranks);
        let plain: f32 = shares.clone().map(|share| share.map(term).sum::<f32>()).sum();
        let sent = shares.flat_map(|share| join(share.map(|at| (Subtree::leaf(at), term(at)))));
        println!("{ranks:5}  {plain:12.7}  {:14.7}", join(sent)[0].1);
    }
}
