//! A rank of the conformance suite in Rust.

mod command;

use std::time::Duration;

use command::{show, Command};
use ddpffi::*;

/// Makes a call on a group or in a scope, which have the same methods but for `recv`'s result.
macro_rules! call {
    ($on:expr, $c:expr, $outputs:expr, $inputs:expr) => {{
        let (on, c) = ($on, $c);
        let mut out = $outputs.iter_mut().map(|array| array.output());
        let mut ins = $inputs.iter().map(|array| array.input());
        let (op, root) = (c.op(), c.number("root"));
        match c.name {
            "all_reduce" => on.all_reduce(first(&mut out), op),
            "all_reduce_coalesced" => on.all_reduce_coalesced(out, op),
            "broadcast" => on.broadcast(first(&mut out), root),
            "broadcast_coalesced" => on.broadcast_coalesced(out, root),
            "reduce" => on.reduce(first(&mut out), root, op),
            "all_gather" => on.all_gather(out, first(&mut ins)),
            "all_gather_into_tensor" => on.all_gather_into_tensor(first(&mut out), first(&mut ins)),
            "gather" => on.gather(out, first(&mut ins), root),
            "scatter" => on.scatter(first(&mut out), ins, root),
            "reduce_scatter" => on.reduce_scatter(first(&mut out), ins, op),
            "reduce_scatter_tensor" => {
                on.reduce_scatter_tensor(first(&mut out), first(&mut ins), op)
            }
            "all_to_all" => on.all_to_all(out, ins),
            "all_to_all_single" => on.all_to_all_single(
                first(&mut out),
                first(&mut ins),
                &c.numbers("out_rows"),
                &c.numbers("in_rows"),
            ),
            "barrier" => on.barrier(),
            "send" => on.send(first(&mut ins), c.number("peer"), c.number("tag") as u32),
            other => panic!("unknown command {other}"),
        }
    }};
}

fn first<T>(items: &mut impl Iterator<Item = T>) -> T {
    items.next().unwrap()
}

fn joined<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

fn quoted(values: impl IntoIterator<Item = Vec<u8>>) -> String {
    joined(
        values
            .into_iter()
            .map(|value| format!("'{}'", value.escape_ascii())),
        " ",
    )
}

fn block(group: &Group, c: &Command) -> Result<String> {
    let (mut outputs, inputs) = (c.arrays("out"), c.arrays("in"));
    let sender = match c.name {
        "recv" => group
            .recv(
                outputs[0].output(),
                c.optional("peer"),
                c.number("tag") as u32,
            )?
            .to_string(),
        _ => call!(group, c, outputs, inputs).map(|()| String::new())?,
    };
    Ok(joined(
        outputs.iter().map(|array| array.show()).chain([sender]),
        " ",
    ))
}

fn start_all(group: &Group, line: &str) -> Result<String> {
    let commands = line.split('&').map(Command::parse);
    let mut calls = Vec::from_iter(commands.map(|c| (c.arrays("out"), c.arrays("in"), c)));
    let senders = group.scope(|scope| {
        let mut works = Vec::new();
        for (outputs, inputs, c) in &mut calls {
            works.push(match c.name {
                "recv" => (
                    true,
                    scope.recv(
                        outputs[0].output(),
                        c.optional("peer"),
                        c.number("tag") as u32,
                    )?,
                ),
                _ => (false, call!(scope, &*c, outputs, inputs)?),
            });
        }
        let finish = |(is_recv, work): (bool, Work)| match is_recv {
            true => work.source().map(|sender| sender.to_string()),
            false => work.wait().map(|()| String::new()),
        };
        works.into_iter().map(finish).collect::<Result<Vec<_>>>()
    })?;
    let words = calls
        .iter()
        .zip(senders)
        .flat_map(|(call, sender)| call.0.iter().map(|array| array.show()).chain([sender]));
    Ok(joined(words, " "))
}

#[derive(Default)]
struct Rank {
    job: Option<Job<Reducer>>,
    reducer: Option<Reducer>,
    parameters: Vec<Key<f32>>,
    buffers: Vec<Key<i64>>,
    /// The last of each is the present one.
    groups: Vec<Group>,
    stores: Vec<Store>,
}

fn group_options(c: &Command) -> GroupOptions {
    let timeout = c
        .optional("timeout")
        .map(|ms| Duration::from_millis(ms as u64));
    GroupOptions {
        backend: Some(c.text("backend").into()),
        timeout,
        ..Default::default()
    }
}

fn sync(reducer: &mut Reducer, keys: &[Key<f32>], c: &Command, marks: &[usize]) -> Result<()> {
    for (&key, given) in keys.iter().zip(c.typed::<f32>("in")) {
        reducer.gradient(key).copy_from_slice(&given.values);
    }
    marks
        .iter()
        .try_for_each(|&index| reducer.mark_ready(keys[index]))?;
    reducer.sync()
}

impl Rank {
    fn store(&self) -> &Store {
        self.stores.last().unwrap()
    }

    fn group(&self) -> &Group {
        self.groups.last().unwrap()
    }

    fn on_store(&mut self, c: &Command) -> Result<String> {
        let (key, keys, values) = (c.text("key"), c.all("key"), c.all("value"));
        let options = StoreOptions {
            is_master: c.number("master") == 1,
            ..Default::default()
        };
        match c.name {
            "reset" => *self = Self::default(),
            "file_store" => self
                .stores
                .push(Store::file(c.text("path"), None, &options)?),
            "tcp_store" => {
                self.stores
                    .push(Store::tcp("127.0.0.1", c.number("port") as u16, &options)?)
            }
            "prefix" => self.stores.push(self.store().with_prefix(key)?),
            "store_timeout" => self
                .store()
                .set_timeout(group_options(c).timeout.unwrap())?,
            "set" => self.store().set(key, values[0])?,
            "append" => self.store().append(key, values[0])?,
            "wait" => self.store().wait(&keys)?,
            "multi_set" => self
                .store()
                .multi_set(&Vec::from_iter(keys.iter().zip(values)))?,
            "get" => return Ok(quoted([self.store().get(key)?])),
            "compare_set" => {
                return Ok(quoted([self
                    .store()
                    .compare_set(key, values[0], values[1])?]))
            }
            "multi_get" => return Ok(quoted(self.store().multi_get(&keys)?)),
            "add" => {
                return Ok(self
                    .store()
                    .add(key, c.text("amount").parse().unwrap())?
                    .to_string())
            }
            "has" => return Ok(self.store().has(&keys)?.to_string()),
            "delete" => return Ok(self.store().delete(key)?.to_string()),
            _ => return self.on_group(c),
        }
        Ok(String::new())
    }

    fn move_to(&mut self, group: Group) -> Result<String> {
        let place = format!(
            "{} {} {}",
            group.rank(),
            group.size(),
            joined(group.lost_ranks()?, ",")
        );
        self.groups.push(group);
        Ok(place)
    }

    fn move_to_part(&mut self, part: Option<Group>) -> Result<String> {
        let Some(part) = part else {
            return Ok("none".into());
        };
        let global = (0..part.size())
            .map(|rank| part.global_rank(rank))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.move_to(part)? + &joined(global, ","))
    }

    fn on_group(&mut self, c: &Command) -> Result<String> {
        let (value, root, tag) = (c.text("value"), c.number("root"), c.number("tag") as u32);
        let (done, inherited) = (|()| String::new(), GroupOptions::default());
        match c.name {
            "group" => self.move_to(Group::new(
                self.store(),
                c.number("rank"),
                c.number("size"),
                &group_options(c),
            )?),
            "join" => self.move_to(Group::join(self.store(), &group_options(c))?),
            "grow" => loop {
                match self.group().grow(self.store())? {
                    Some(grown) => break self.move_to(grown),
                    None => std::thread::sleep(Duration::from_millis(10)),
                }
            },
            "shrink" => self.move_to(self.group().shrink(None)?),
            "split" => self.move_to_part(self.group().split(
                c.optional("color"),
                c.number("key") as i64,
                &inherited,
            )?),
            "subgroup" => {
                self.move_to_part(self.group().subgroup(&c.numbers("ranks"), &inherited)?)
            }
            "abort" => self.group().abort().map(done),
            "close" => self.groups.pop().unwrap().close().map(done),
            "all_gather_bytes" => Ok(quoted(self.group().all_gather_bytes(value)?)),
            "gather_bytes" => Ok(quoted(self.group().gather_bytes(value, root)?)),
            "broadcast_bytes" => Ok(quoted([self.group().broadcast_bytes(value, root)?])),
            "scatter_bytes" => Ok(quoted([self
                .group()
                .scatter_bytes(&c.all("value"), root)?])),
            "send_bytes" => self
                .group()
                .send_bytes(value, c.number("peer"), tag)
                .map(done),
            "recv_bytes" => {
                let (got, sender) = self.group().recv_bytes(None, tag)?;
                Ok(format!("{} {sender}", quoted([got])))
            }
            "shard" => {
                let sampler = Sampler {
                    samples: c.number("samples"),
                    seed: c.number("seed") as i64,
                    epoch: c.number("epoch"),
                    start: c.number("start"),
                    skip_shuffle: c.number("shuffle") == 0,
                    tail: match c.text("tail") {
                        "drop" => Tail::Drop,
                        "uneven" => Tail::Uneven,
                        _ => Tail::Pad,
                    },
                };
                Ok(joined(
                    sampler.indices(c.number("rank"), c.number("size"))?,
                    ",",
                ))
            }
            "reducer" => self.make_reducer(c).map(done),
            "attach" | "sync" | "weight" | "join_reducer" => self.on_reducer(c),
            "job" | "step" | "on_one_rank" => self.on_job(c),
            _ => block(self.group(), c),
        }
    }

    fn make_reducer(&mut self, c: &Command) -> Result<()> {
        let hook = match c.text("hook") {
            "fp16_compress" => Hook::Builtin(BuiltinHook::Fp16Compress),
            "maximum" => {
                Hook::function(|group, bucket| group.all_reduce(bucket.buffer::<f32>()?, Op::Max))
            }
            "failing" => Hook::function(|_, _| Err(Error::callback("this hook fails"))),
            _ => Hook::default(),
        };
        let reducer = self.reducer.insert(Reducer::new(ReducerOptions {
            hook,
            ..Default::default()
        }));
        (self.parameters, self.buffers) = Default::default();
        for (index, array) in c.typed("out").into_iter().enumerate() {
            self.parameters.push(reducer.add_parameter(
                &format!("p{index}"),
                array.values,
                &array.shape,
            )?);
        }
        for (index, array) in c.typed("buffer").into_iter().enumerate() {
            self.buffers.push(reducer.add_buffer(
                &format!("b{index}"),
                array.values,
                &array.shape,
            )?);
        }
        Ok(())
    }

    fn on_reducer(&mut self, c: &Command) -> Result<String> {
        let (reducer, keys, mut words) =
            (self.reducer.as_mut().unwrap(), &self.parameters, Vec::new());
        match c.name {
            "attach" => {
                reducer.attach(self.groups.last().unwrap())?;
                words.extend(keys.iter().map(|&key| show(&reducer[key])));
                words.extend(self.buffers.iter().map(|&key| show(&reducer[key])));
            }
            "sync" => {
                sync(reducer, keys, c, &c.numbers("mark"))?;
                words.extend(keys.iter().map(|&key| show(reducer.gradient(key))));
                words.extend(
                    keys.iter()
                        .map(|&key| reducer.has_gradient(key).unwrap().to_string()),
                );
            }
            "weight" => reducer.set_weight(c.text("value").parse().unwrap())?,
            _ => words.extend(reducer.join(false)?.map(|last| last.to_string())),
        }
        Ok(words.join(" "))
    }

    fn on_job(&mut self, c: &Command) -> Result<String> {
        let key = self.parameters[0];
        if c.name == "job" {
            let options = JobOptions {
                group: group_options(c),
                store: self.stores.last(),
                rank: c.number("rank"),
                size: c.number("size"),
                min_size: c.number("min_size"),
                checkpoint: Some(c.text("checkpoint").into()),
                ..Default::default()
            };
            let job = self
                .job
                .insert(Job::new(self.reducer.take().unwrap(), &options)?);
            return Ok(format!("{} {}", job.steps()?, show(&job.state()[key])));
        }
        let job = self.job.as_mut().unwrap();
        if c.name == "on_one_rank" {
            return Ok(quoted([job.on_one_rank(|_| Ok(c.text("value").into()))?]));
        }
        let stopper = job.stopper();
        job.step(|reducer, group, _| {
            reducer.attach(group)?;
            sync(reducer, &[key], c, &[0])?;
            let (values, gradient) = reducer.value_and_gradient(key);
            values
                .iter_mut()
                .zip(gradient)
                .for_each(|(value, slope)| *value += *slope);
            match c.text("then") {
                "fail" => Err(Error::callback("this step fails")),
                "stop" => stopper.request_stop(),
                _ => Ok(()),
            }
        })?;
        let size = job.with_group(|group| Ok(group.size()))?;
        Ok(format!(
            "{} {size} {}",
            job.steps()?,
            show(&job.state()[key])
        ))
    }
}

fn main() {
    let mut rank = Rank::default();
    for line in std::io::stdin().lines().map(|line| line.unwrap()) {
        let reply = match line.strip_prefix("start ") {
            Some(calls) => start_all(rank.group(), calls),
            None => rank.on_store(&Command::parse(line.trim_start_matches("block "))),
        };
        match reply {
            Ok(words) => println!("{words}"),
            Err(error) => println!(
                "error {} {} # {:?}",
                error.code() as i32,
                joined(error.ranks(), ","),
                error.to_string()
            ),
        }
    }
}
