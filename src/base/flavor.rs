//! Which provider this copy of the library is.

/// The provider that a copy of the library registers, chosen by its file name.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Flavor {
    Weft,
    Shm,
    Verbs,
    DropInShm,
    DropInVerbs,
}

impl Flavor {
    pub fn from_file_name(name: &str) -> Self {
        match name {
            "libweft_shm-fi.so" => Self::Shm,
            "libweft_verbs-fi.so" => Self::Verbs,
            "libshm-fi.so" => Self::DropInShm,
            "libverbs-fi.so" => Self::DropInVerbs,
            _ => Self::Weft,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Weft => "weft",
            Self::Shm => "weft_shm",
            Self::Verbs => "weft_verbs",
            Self::DropInShm => "shm",
            Self::DropInVerbs => "verbs",
        }
    }

    pub fn has_shm(self) -> bool {
        matches!(self, Self::Weft | Self::Shm | Self::DropInShm)
    }

    pub fn has_verbs(self) -> bool {
        matches!(self, Self::Weft | Self::Verbs | Self::DropInVerbs)
    }

    pub fn is_drop_in(self) -> bool {
        matches!(self, Self::DropInShm | Self::DropInVerbs)
    }

    /// The environment variable that holds a parameter.
    pub fn variable(self, parameter: &str) -> String {
        format!("FI_{}_{parameter}", self.name()).to_uppercase()
    }

    pub(super) fn has_any(self) -> bool {
        self.has_shm() || self.has_verbs()
    }
}
