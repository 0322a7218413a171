//! What a tensor is, from its name. Releases and layer implementations spell one thing in many ways, and the files
//! do not record how tensor parallelism split it.

use std::collections::HashMap;

use super::Param;
use crate::checkpoint::Tensor;
use crate::{Error, Result};

/// Other spellings within a layer, and Megatron-Core's own. Each applies to the result of those before it.
const SPELLINGS: &[(&str, &str)] = &[
    (".transformer_layer.", "."),
    (".mtp_model_layer.", "."),
    (".attention.", ".self_attention."),
    (".layernorm_qkv.", ".linear_qkv."),
    (".query_key_value.", ".linear_qkv."),
    (".self_attention.linear_qkv.layer_norm_", ".input_layernorm."),
    (".input_norm.", ".input_layernorm."),
    ("_attention.dense.", "_attention.linear_proj."),
    ("_attention.proj.", "_attention.linear_proj."),
    (".mlp.linear_fc1.layer_norm_", ".pre_mlp_layernorm."),
    (".layernorm_mlp.layer_norm_", ".pre_mlp_layernorm."),
    (".post_attention_layernorm.", ".pre_mlp_layernorm."),
    (".post_attention_norm.", ".pre_mlp_layernorm."),
    (".layernorm_mlp.fc1_", ".mlp.linear_fc1."),
    (".layernorm_mlp.fc2_", ".mlp.linear_fc2."),
    (".dense_h_to_4h.", ".linear_fc1."),
    (".dense_4h_to_h.", ".linear_fc2."),
];
/// What may stand before the names of a plain language model.
const WRAPPERS: [&str; 7] =
    ["model.", "module.", "language_model.", "embedding.", "decoder.", "encoder.", "transformer."];
const SPLIT_BY_ROWS: &[&str] = &[
    "word_embeddings",
    "output_layer",
    "lm_head",
    "linear_qkv",
    "linear_q",
    "linear_kv",
    "query",
    "key_value",
    "linear_q_proj",
    "linear_q_up_proj",
    "linear_kv_up_proj",
    "eh_proj",
    "linear_fc1",
];
/// The stack of multi-token prediction's layers.
pub const PREDICTION: &str = ".mtp";
const NEVER_SPLIT: [&str; 5] = ["norm", "position_embeddings", "tokentype_embeddings", "router", "gate_weight"];
const NOT_TRAINED: [&str; 3] = ["expert_bias", "local_tokens_per_expert", "inv_freq"];
pub const EXPERTS: &str = ".local_experts.";

/// A name, taken apart.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Part {
    /// What precedes `layers`; empty for the layers of a plain language model.
    pub stack: String,
    pub layer: Option<u64>,
    pub expert: Option<u64>,
    /// The rest, as Megatron-Core's local layers spell it: `self_attention.linear_qkv.weight`.
    pub role: String,
}

/// What precedes `marker`, the number after it, and what follows that, from its dot on.
pub fn around_number<'a>(name: &'a str, marker: &str) -> Option<(&'a str, u64, &'a str)> {
    let (before, after) = name.split_once(marker)?;
    let (number, rest) = after.split_at(after.find('.')?);
    Some((before, number.parse::<u32>().ok()?.into(), rest))
}

impl Part {
    pub fn of(name: &str) -> Self {
        let bare = WRAPPERS.iter().fold(name, |name, wrapper| name.strip_prefix(wrapper).unwrap_or(name));
        // MS-AMP's Megatron wraps every linear weight, the output layer's too.
        let bare = bare.replace(".linear.weight", ".weight");
        let dotted = format!(".{bare}");
        let Some((stack, layer, rest)) = around_number(&dotted, ".layers.") else {
            let role =
                bare.replace("final_norm.", "final_layernorm.").replace("word_embeddings_for_head", "output_layer");
            return Self { stack: String::new(), layer: None, expert: None, role };
        };
        let role = SPELLINGS.iter().fold(rest.to_owned(), |role, (other, own)| role.replacen(other, own, 1));
        let (expert, role) = match around_number(&role, EXPERTS) {
            Some((before, expert, after)) => (Some(expert), format!("{before}{after}")),
            None => (None, role),
        };
        Self { stack: stack.to_owned(), layer: Some(layer), expert, role: role[1..].to_owned() }
    }

    pub fn is_embedding(&self) -> bool {
        self.role == "word_embeddings.weight"
    }

    pub fn is_output(&self) -> bool {
        self.role == "output_layer.weight"
    }

    pub fn is_expert(&self) -> bool {
        self.role.starts_with("mlp.experts.")
    }

    pub fn is_trained(&self) -> bool {
        !NOT_TRAINED.iter().any(|ending| self.role.ends_with(ending))
    }

    /// Sorts by the order in which a model registers its parts.
    pub fn place_in_model(&self) -> (u8, String, Option<u64>) {
        let section = match self.layer {
            None if self.role.contains("_embeddings.") => 0,
            None if self.role.starts_with("output_layer.") => 4,
            None => 2,
            Some(_) if self.stack == PREDICTION => 3,
            Some(_) => 1,
        };
        (section, self.stack.clone(), self.layer)
    }

    /// Whether Transformer Engine can hold it in FP8.
    pub fn is_linear_weight(&self) -> bool {
        let (module, leaf) = self.module_and_leaf();
        self.layer.is_some() && module.starts_with("linear_") && leaf == "weight"
    }

    fn module_and_leaf(&self) -> (&str, &str) {
        let mut parts = self.role.rsplit('.');
        let leaf = parts.next().unwrap_or_default();
        (parts.next().unwrap_or_default(), leaf)
    }
}

/// How tensor parallelism shares a tensor out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    Whole,
    Along(usize),
    /// Each rank has its share of the gate rows, then its share of the up rows.
    Gated,
    /// Latent attention's down projections: Transformer Engine copies them, and other layers split them by rows.
    WholeOrRows,
    Unknown,
}

impl Split {
    /// The split of each of one rank's parameters, or of a whole model's.
    pub fn of_each(params: &[Param]) -> Vec<Self> {
        let parts: Vec<Part> = params.iter().map(|param| Part::of(&param.name)).collect();
        let shapes: HashMap<&Part, &[u64]> =
            parts.iter().zip(params.iter().map(|param| param.stored.shape())).collect();
        // Several arguments turn gating on, and files can have no arguments; the shapes always show it.
        let is_gated = |part: &Part| {
            let block = part.role.rsplit_once("linear_fc1.").map_or("", |(block, _)| block);
            let second = shapes.get(&Part { role: format!("{block}linear_fc2.weight"), ..part.clone() });
            second.and_then(|shape| shape.get(1)).map(|inner| 2 * inner) == shapes[part].first().copied()
        };
        let split = |part: &Part| match part.module_and_leaf() {
            // Mamba splits its norm too.
            _ if part.role.starts_with("mixer.norm.") => Self::Along(0),
            (_, "softmax_offset") => Self::Along(0),
            (module, leaf) if NEVER_SPLIT.iter().any(|word| module.contains(word) || leaf.contains(word)) => {
                Self::Whole
            }
            _ if !part.is_trained() => Self::Whole,
            ("linear_fc1", _) if is_gated(part) => Self::Gated,
            (module, _) if SPLIT_BY_ROWS.contains(&module) => Self::Along(0),
            ("linear_q_down_proj" | "linear_kv_down_proj", _) => Self::WholeOrRows,
            ("linear_proj" | "linear_fc2", "weight") => Self::Along(1),
            ("linear_proj" | "linear_fc2", "bias") => Self::Whole,
            _ => Self::Unknown,
        };
        parts.iter().map(split).collect()
    }

    pub fn join(self, shares: &[Tensor]) -> Result<Tensor> {
        let (first, others) = (&shares[0], &shares[1..]);
        if let Some(odd) = others.iter().find(|other| other.shape() != first.shape()) {
            return Err(Error::damaged("its tensor-parallel shares differ in shape")
                .compare(format_args!("{:?}", first.shape()), format_args!("{:?}", odd.shape())));
        }
        match self {
            _ if others.is_empty() => Ok(first.clone()),
            Self::Whole | Self::WholeOrRows | Self::Unknown => {
                Ok(others.iter().fold(first.clone(), |whole, copy| whole.with_replica(copy)))
            }
            Self::Along(dim) => Tensor::concat(dim, shares),
            Self::Gated => {
                let halves = (0..2).flat_map(|half| shares.iter().map(move |share| share.share(0, half, 2)));
                Tensor::concat(0, &halves.collect::<Result<Vec<_>>>()?)
            }
        }
    }

    pub fn share(self, whole: &Tensor, rank: u64, ranks: u64) -> Result<Tensor> {
        match self {
            Self::Along(dim) => whole.share(dim, rank, ranks),
            Self::Gated => {
                Tensor::concat(0, &[whole.share(0, rank, 2 * ranks)?, whole.share(0, ranks + rank, 2 * ranks)?])
            }
            Self::Whole | Self::WholeOrRows | Self::Unknown => Ok(whole.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Part;

    #[test]
    fn every_spelling_of_a_tensor_has_one_role() {
        let spellings: [(&str, &[&str]); 4] = [
            (
                "input_layernorm.bias",
                &["self_attention.linear_qkv.layer_norm_bias", "self_attention.layernorm_qkv.layer_norm_bias"],
            ),
            ("pre_mlp_layernorm.weight", &["mlp.linear_fc1.layer_norm_weight", "post_attention_norm.weight"]),
            ("self_attention.linear_proj.weight", &["attention.dense.weight", "self_attention.dense.linear.weight"]),
            ("mlp.linear_fc1.weight", &["layernorm_mlp.fc1_weight", "mlp.dense_h_to_4h.weight"]),
        ];
        for (role, others) in spellings {
            for other in others {
                let part = Part::of(&format!("language_model.encoder.layers.12.{other}"));
                assert_eq!((&*part.stack, part.layer, &*part.role), ("", Some(12), role));
            }
        }
    }
}
