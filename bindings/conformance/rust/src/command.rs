use ddpffi::{Bf16, Complex, Element, Op, Tensor, TensorMut, F16};

/// A name, and the values of each key.
pub struct Command<'a> {
    pub name: &'a str,
    pairs: Vec<(&'a str, &'a str)>,
}

fn split(text: &str, separator: char) -> Vec<usize> {
    text.split(separator)
        .filter_map(|word| word.parse().ok())
        .collect()
}

impl<'a> Command<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut words = text.split_whitespace();
        Self {
            name: words.next().unwrap(),
            pairs: words.filter_map(|word| word.split_once('=')).collect(),
        }
    }

    pub fn all(&self, key: &str) -> Vec<&'a str> {
        self.pairs
            .iter()
            .filter(|pair| pair.0 == key)
            .map(|pair| pair.1)
            .collect()
    }

    pub fn text(&self, key: &str) -> &'a str {
        self.all(key).first().unwrap_or(&"")
    }

    pub fn optional(&self, key: &str) -> Option<usize> {
        self.text(key).parse().ok()
    }

    pub fn number(&self, key: &str) -> usize {
        self.optional(key).unwrap_or(0)
    }

    pub fn numbers(&self, key: &str) -> Vec<usize> {
        split(self.text(key), ',')
    }

    pub fn op(&self) -> Op {
        match self.text("op") {
            "avg" => Op::Avg,
            "product" => Op::Product,
            "min" => Op::Min,
            "max" => Op::Max,
            "band" => Op::BitAnd,
            "bor" => Op::BitOr,
            "bxor" => Op::BitXor,
            "premul" => Op::PremulSum(self.text("factor").parse().unwrap()),
            _ => Op::Sum,
        }
    }

    pub fn typed<T: Element>(&self, key: &str) -> Vec<Typed<T>> {
        self.all(key).into_iter().map(Typed::parse).collect()
    }

    pub fn arrays(&self, key: &str) -> Vec<Box<dyn Array>> {
        macro_rules! parse {
            ($text:ident: $($type:ty),*) => {
                match $text.split(':').next().unwrap() {
                    $(<$type>::NAME => Box::new(Typed::<$type>::parse($text)) as Box<dyn Array>,)*
                    other => panic!("unknown dtype {other}"),
                }
            };
        }
        let parse = |text: &str| parse!(text: i8, i16, i32, i64, u8, u16, u32, u64, F16, Bf16, f32, f64, Complex<f32>, Complex<f64>, bool);
        self.all(key).into_iter().map(parse).collect()
    }
}

pub struct Typed<T> {
    pub values: Vec<T>,
    pub shape: Vec<usize>,
}

impl<T: Element> Typed<T> {
    fn parse(text: &str) -> Self {
        let [_, shape, hex] = text.split(':').collect::<Vec<_>>()[..] else {
            panic!("{text} is no tensor")
        };
        let byte = |place| u8::from_str_radix(&hex[place..place + 2], 16).unwrap();
        let bytes = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
        // SAFETY: the suite sends valid elements.
        let read = |chunk: &[u8]| unsafe { chunk.as_ptr().cast::<T>().read_unaligned() };
        Self {
            values: bytes.chunks_exact(size_of::<T>()).map(read).collect(),
            shape: split(shape, 'x'),
        }
    }
}

pub fn show<T: Element>(values: &[T]) -> String {
    // SAFETY: no element has padding.
    let bytes =
        unsafe { std::slice::from_raw_parts(values.as_ptr().cast::<u8>(), size_of_val(values)) };
    bytes.iter().fold(format!("{}:", T::NAME), |text, byte| {
        format!("{text}{byte:02x}")
    })
}

/// A `Typed` of any element.
pub trait Array {
    fn input(&self) -> Tensor<'_>;
    fn output(&mut self) -> TensorMut<'_>;
    fn show(&self) -> String;
}

impl<T: Element> Array for Typed<T> {
    fn input(&self) -> Tensor<'_> {
        Tensor::new(&self.values, &self.shape)
    }

    fn output(&mut self) -> TensorMut<'_> {
        TensorMut::new(&mut self.values, &self.shape)
    }

    fn show(&self) -> String {
        show(&self.values)
    }
}
