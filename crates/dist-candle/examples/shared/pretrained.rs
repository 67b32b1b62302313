//! A model's files, from a folder or from the Hugging Face hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use dist_candle::nn::{VarBuilder, VarMap};
use dist_hf::hub::{self, Files};
use dist_hf::{Tokenizer, files};
use serde::de::DeserializeOwned;

const WEIGHTS: &str = "model.safetensors";

pub(crate) struct Pretrained {
    pub(crate) folder: PathBuf,
}

impl Pretrained {
    pub(crate) fn fetch(name: &str) -> Result<Self> {
        Ok(Self { folder: hub::locate(Path::new(name), Files::WithWeights)? })
    }

    fn read(&self, file: &str) -> Result<Vec<u8>> {
        let path = self.folder.join(file);
        fs::read(&path).with_context(|| path.display().to_string())
    }

    pub(crate) fn config<C: DeserializeOwned>(&self) -> Result<C> {
        serde_json::from_slice(&self.read(files::CONFIG)?).context(files::CONFIG)
    }

    /// The weights as constants, in f32.
    pub(crate) fn weights(&self, device: &Device) -> Result<VarBuilder<'static>> {
        Ok(VarBuilder::from_buffered_safetensors(self.read(WEIGHTS)?, DType::F32, device)?)
    }

    /// Writes `vars` into `folder`, with this model's configuration and tokenizer.
    pub(crate) fn export(&self, vars: &VarMap, folder: &Path) -> Result<()> {
        for file in Tokenizer::FILES.into_iter().chain([files::GENERATION_CONFIG]) {
            if self.folder.join(file).exists() {
                fs::write(folder.join(file), self.read(file)?)?;
            }
        }
        Ok(vars.save(folder.join(WEIGHTS))?)
    }
}
