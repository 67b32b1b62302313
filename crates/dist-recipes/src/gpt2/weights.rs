//! A folder's safetensors, under the names and in the element type of [`Gpt`]'s parameters.

use std::collections::BTreeMap;
use std::path::Path;

use dist_ckpt::Checkpoint;
use dist_core::state::{Piece, Placement, Restore, Source, TensorInfo};
use dist_core::{DType, Error, Float, Result, bf16, f16};
use dist_nn::Gpt;

use crate::paths::newest_step;
use crate::shapes::shapes;

pub(crate) const FILE: &str = "model.safetensors";
const PREFIX: &str = "transformer.";
const EMBEDDING: &str = "wte.weight";
const HEAD: &str = "lm_head.weight";
/// Elements that are read at a time when every weight is looked at.
const WINDOW: usize = 1 << 22;

/// A parameter's name in `GPT2LMHeadModel`.
pub(crate) fn exported_name(name: &str) -> String {
    if name == HEAD { name.to_owned() } else { format!("{PREFIX}{name}") }
}

struct Stored {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
}

/// Weights that are known to be those of one architecture: none missing and none to spare.
pub(crate) struct Pretrained {
    file: Checkpoint,
    parameters: BTreeMap<String, Stored>,
}

impl Pretrained {
    pub(crate) fn open(folder: &Path, gpt: &Gpt) -> Result<Self> {
        let file = open_file(folder)?;
        let path = file.path().to_owned();
        Self::matching(file, gpt).map_err(|error| Error::invalid(path.display(), error))
    }

    fn matching(file: Checkpoint, gpt: &Gpt) -> Result<Self> {
        let refuse = |name: &str, reason| Error::invalid(format_args!("tensor `{name}`"), reason);
        let mut expected = shapes(&gpt.layers()?);
        // A tied head may be stored beside the embedding, or instead of it.
        expected.insert(HEAD.into(), vec![gpt.vocabulary, gpt.width]);
        let mut parameters = BTreeMap::new();
        for tensor in file.tensors() {
            let (name, own) =
                (tensor.name, tensor.name.strip_prefix(PREFIX).unwrap_or(tensor.name));
            // Old versions of transformers saved the causal mask.
            if own.ends_with(".attn.bias") || own.ends_with(".attn.masked_bias") {
                continue;
            }
            let shape = expected.get(own);
            let shape = shape.ok_or_else(|| refuse(name, "config.json has no place for it"))?;
            let what = format_args!("shape of tensor `{name}`, by config.json");
            Error::expect_equal(what, &shape[..], tensor.shape)?;
            let Some(dtype @ (DType::F32 | DType::F16 | DType::BF16)) = tensor.element_type.dtype()
            else {
                let what = format_args!("type of tensor `{name}`");
                return Err(Error::mismatch(what, "f32, f16 or bf16", tensor.element_type));
            };
            let stored = Stored { name: name.into(), dtype, shape: shape.clone() };
            if parameters.insert(own.to_owned(), stored).is_some() {
                return Err(refuse(own, "it is there both with and without `transformer.`"));
            }
        }
        let mut weights = Self { file, parameters };
        if gpt.tied {
            expected.remove(HEAD);
            weights.tie_head()?;
        }
        match expected.keys().find(|name| !weights.parameters.contains_key(*name)) {
            Some(name) => Err(refuse(name, "it is missing")),
            None => Ok(weights),
        }
    }

    fn tie_head(&mut self) -> Result<()> {
        let Some(head) = self.parameters.remove(HEAD) else { return Ok(()) };
        match self.parameters.get(EMBEDDING) {
            None => _ = self.parameters.insert(EMBEDDING.into(), head),
            Some(embedding) if self.hash_of([embedding])? == self.hash_of([&head])? => {}
            Some(_) => {
                let reason = "it differs from the embedding; if that is intended, set \
                              tie_word_embeddings to false in config.json";
                return Err(Error::invalid(format_args!("tensor `{HEAD}`"), reason));
            }
        }
        Ok(())
    }

    /// Fails if `folder` also holds checkpoints, and training has gone on since these weights were
    /// exported. The last norm's bias shows that, since every update moves it.
    pub(crate) fn require_no_newer_step(&self, folder: &Path) -> Result<()> {
        const BIAS: &str = "ln_f.bias";
        let Some(step) = newest_step(folder)? else { return Ok(()) };
        let shape = &self.parameters[BIAS].shape;
        let read = |from: &Restore<'_>| {
            let mut values = vec![0.0f32; shape.iter().product()];
            from.tensor(BIAS, shape, &Placement::Replicated, &mut values).map(|()| values)
        };
        let saved = read(&Restore::new(&Checkpoint::open(folder)?).nest("model"));
        if saved.ok() == Some(read(&Restore::new(self))?) {
            return Ok(());
        }
        let reason = format_args!(
            "its exported weights are older than step {step} beside them; repeat that run's command \
             with --steps {step} and --export to export that step"
        );
        Err(Error::invalid(folder.display(), reason))
    }

    /// Of the values alone, however they are stored.
    pub(crate) fn hash(&self) -> Result<blake3::Hash> {
        self.hash_of(self.parameters.values())
    }

    fn hash_of<'a>(&self, tensors: impl IntoIterator<Item = &'a Stored>) -> Result<blake3::Hash> {
        let (mut hash, mut window) = (blake3::Hasher::new(), Vec::new());
        for stored @ Stored { shape, .. } in tensors {
            let len = shape.iter().product();
            for start in (0..len).step_by(WINDOW) {
                window.resize(WINDOW.min(len - start) * size_of::<f32>(), 0);
                let range = Some(start..len.min(start + WINDOW));
                let piece = Piece { offset: vec![0; shape.len()], shape: shape.clone(), range };
                self.read_as_f32(stored, &Placement::Piece(piece), &mut window)?;
                hash.update(&window);
            }
        }
        Ok(hash.finalize())
    }

    fn read_as_f32(&self, stored: &Stored, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        match stored.dtype {
            DType::F16 => self.widen::<f16>(stored, placement, bytes),
            DType::BF16 => self.widen::<bf16>(stored, placement, bytes),
            _ => self.file.read(&stored.name, placement, bytes),
        }
    }

    fn widen<F: Float<Wide = f32>>(
        &self,
        stored: &Stored,
        placement: &Placement,
        bytes: &mut [u8],
    ) -> Result<()> {
        let wide = bytes.as_chunks_mut().0;
        let mut narrow = vec![F::default(); wide.len()];
        Restore::new(&self.file).tensor(&stored.name, &stored.shape, placement, &mut narrow)?;
        wide.iter_mut().zip(narrow).for_each(|(wide, value)| *wide = value.to_wide().to_ne_bytes());
        Ok(())
    }
}

fn open_file(folder: &Path) -> Result<Checkpoint> {
    // In the order in which transformers looks for them.
    let present = |names: [&'static str; 2]| names.into_iter().find(|it| folder.join(it).exists());
    if let Some(name) = present([FILE, "model.safetensors.index.json"]) {
        return Ok(Checkpoint::open(folder.join(name))?);
    }
    let reason = match present(["pytorch_model.bin", "pytorch_model.bin.index.json"]) {
        Some(pickle) => format!(
            "it has only {pickle}, and pickles are not read; transformers' save_pretrained writes {FILE}"
        ),
        None => format!("it has no {FILE}"),
    };
    Err(Error::invalid(folder.display(), reason))
}

impl Source for Pretrained {
    fn value(&self, _: &str) -> Result<Option<String>> {
        Ok(None)
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        let stored = self.parameters.get(name);
        Ok(stored.map(|stored| TensorInfo::new(DType::F32, stored.shape.clone(), Vec::new())))
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        let stored = self.parameters.get(name);
        let stored = stored.ok_or_else(|| Error::invalid(name, "no such parameter"))?;
        self.read_as_f32(stored, placement, bytes)
    }
}
