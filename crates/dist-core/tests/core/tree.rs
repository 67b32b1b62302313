use std::ops::Range;

use dist_core::Subtree;

/// The tree by its definition: pair up neighbours, level by level.
fn by_levels(leaves: Range<usize>) -> String {
    let mut level: Vec<String> = leaves.map(|leaf| leaf.to_string()).collect();
    while level.len() > 1 {
        let pair = |pair: &[String]| match pair {
            [left, right] => format!("({left}+{right})"),
            _ => pair[0].clone(),
        };
        level = level.chunks(2).map(pair).collect();
    }
    level.remove(0)
}

#[test]
fn any_split_of_the_leaves_joins_into_the_same_tree() {
    assert_eq!(by_levels(0..7), "(((0+1)+(2+3))+((4+5)+6))");
    for total in 1..=19 {
        for (a, b) in (0..=total).flat_map(|b| (0..=b).map(move |a| (a, b))) {
            let mut stack: Vec<(Subtree, String)> = Vec::new();
            for part in
                [0..a, a..b, b..total].into_iter().flat_map(|own| Subtree::cover(own, total))
            {
                let mut top = (part, by_levels(part.leaves()));
                while let Some(parent) = stack.last().and_then(|left| left.0.join(top.0, total)) {
                    top = (parent, format!("({}+{})", stack.pop().unwrap().1, top.1));
                }
                stack.push(top);
            }
            assert_eq!(stack.len(), 1, "{total} leaves cut at {a} and {b}");
            assert_eq!(stack[0].1, by_levels(0..total));
        }
    }
}

#[test]
fn a_cover_is_as_small_as_can_be() {
    let cover = |leaves, total| {
        Subtree::cover(leaves, total).into_iter().map(Subtree::leaves).collect::<Vec<_>>()
    };
    assert_eq!(cover(3..8, 8), [3..4, 4..8]);
    assert_eq!(cover(0..7, 8), [0..4, 4..6, 6..7]);
    assert_eq!(cover(2..7, 7), [2..4, 4..7]);
    assert_eq!(cover(5..5, 7), []);
}
