//! How the next token is drawn.

use dist_core::{Error, RandomKey, Result};

/// How a [`Generator`](crate::Generator) draws its tokens. The same settings give the same text.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to generate, like `max_new_tokens` in `transformers`. The default is 240.
    /// The model's stop tokens and stop strings end the text sooner.
    pub tokens: usize,
    /// The number that the logits are divided by before a token is drawn. The default is 0.8, and
    /// at 0 the likeliest token is always taken.
    pub temperature: f64,
    /// The number of likeliest tokens that each draw is limited to, or 0 for no limit. The default
    /// is 50.
    pub top_k: usize,
    /// The seed of the random draws. The default is 0.
    pub seed: u64,
    /// The number of compute threads. The default, 0, means one per core.
    pub threads: usize,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { tokens: 240, temperature: 0.8, top_k: 50, seed: 0, threads: 0 }
    }
}

impl Sampling {
    /// Fails unless the temperature is finite and at least 0, and there are at most 1,024 threads.
    pub fn validate(&self) -> Result<()> {
        if !(self.temperature.is_finite() && self.temperature >= 0.0) {
            let expected = "a finite number of at least 0";
            return Err(Error::mismatch("temperature", expected, self.temperature));
        }
        if self.threads > crate::MAX_THREADS {
            let expected = format_args!("at most {}", crate::MAX_THREADS);
            return Err(Error::mismatch("threads", expected, self.threads));
        }
        Ok(())
    }

    /// Draws the token at `position` of the new text, from all but the `barred` ones.
    pub(super) fn draw(&self, logits: &[f32], position: usize, barred: &[u32]) -> Result<u32> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::invalid("the model", "its logits are not finite"));
        }
        let mut candidates: Vec<_> = logits.iter().map(|&it| f64::from(it)).zip(0..).collect();
        candidates.retain(|(_, token)| !barred.contains(token));
        let likelier = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if (1..candidates.len()).contains(&self.top_k) {
            candidates.select_nth_unstable_by(self.top_k, likelier);
            candidates.truncate(self.top_k);
        }
        if self.temperature > 0.0 {
            // The largest of the logits plus Gumbel noise is a draw from their softmax.
            let key = RandomKey::new(self.seed).named("sample").at(position as u64);
            for (logit, token) in &mut candidates {
                *logit -= self.temperature * libm::log(-libm::log(key.uniform((*token).into())));
            }
        }
        Ok(candidates.into_iter().min_by(likelier).map_or(0, |(_, token)| token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_softmax_of_the_top_k_at_the_temperature() {
        let sampling = Sampling { temperature: 0.5, top_k: 3, ..Sampling::default() };
        let logits = [1.0f32, 3.0, 2.0, 4.0].map(f32::ln);
        let mut shares = [0.0; 4];
        for position in 0..20_000 {
            shares[sampling.draw(&logits, position, &[]).unwrap() as usize] += 1.0 / 20_000.0;
        }
        assert_eq!(shares[0], 0.0);
        for (share, square) in shares[1..].iter().zip([9.0, 4.0, 16.0]) {
            assert!(f64::abs(share - square / 29.0) < 0.015, "{shares:?}");
        }
    }
}
