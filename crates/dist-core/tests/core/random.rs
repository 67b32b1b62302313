use dist_core::{Init, RandomKey};

fn moments(values: &[f64]) -> (f64, f64) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64)
}

#[test]
fn initialisers_have_their_stated_moments() {
    let xavier = Init::Xavier { fan_in: 30, fan_out: 20 };
    for (init, variance) in [(Init::Normal { std: 0.5 }, 0.25), (xavier, 2.0 / 50.0)] {
        let mut values = vec![0.0f64; 100_000];
        init.fill(RandomKey::new(3), 0, &mut values);
        let (mean, measured) = moments(&values);
        assert!(mean.abs() < 0.005 && (measured / variance - 1.0).abs() < 0.02, "{init:?}");

        let mut shard = [0.0f64; 5];
        init.fill(RandomKey::new(3), 777, &mut shard);
        assert_eq!(shard, values[777..782]);
    }
}

#[test]
fn neighbouring_keys_are_uncorrelated() {
    let root = RandomKey::new(0);
    let keys = [root, RandomKey::new(1), root.at(0), root.at(1), root.named(""), root.named("a")];
    for (index, a) in keys.iter().enumerate() {
        for b in &keys[..index] {
            let products: Vec<_> = (0..20_000).map(|i| a.normal(i) * b.normal(i)).collect();
            assert!(moments(&products).0.abs() < 0.03);
        }
    }
}

#[test]
fn permute_visits_every_index_once() {
    for len in [1, 2, 3, 16, 17, 1000] {
        let order =
            |seed| (0..len).map(|i| RandomKey::new(seed).permute(i, len)).collect::<Vec<_>>();
        let mut sorted = order(0);
        sorted.sort_unstable();
        assert_eq!(sorted, (0..len).collect::<Vec<_>>());
        assert!(len < 16 || (order(0) != order(1) && order(0) != sorted));
    }
}
