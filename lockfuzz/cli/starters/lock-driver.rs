// This program is a lockfuzz driver, through which lockfuzz tests a lock written in Rust.
// Replace the bodies of acquire and release with your own lock.
//
// lockfuzz starts the driver once for each worker, and passes a path in a fresh folder as its argument. lockfuzz then
// writes one call per line to standard input, and the driver answers each call with one line on standard output:
//
//     acquire   Answer "yes" once the lock is held, or "no" if it is busy. The call may also wait for the lock.
//     release   Answer "yes" once the lock is released.
//
// A call that fails answers "error" and a message. Standard output is only for these answers, so print anything else
// with eprintln!(). lockfuzz's docs/drivers.md describes the optional calls, such as "held" and "work".
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, ErrorKind};
use std::process::Command;

struct Lock {
    path: String,
    held: Option<File>,
}

impl Lock {
    /// Returns true once the lock is held, or false if the lock is busy. File::try_lock needs Rust 1.89, so this
    /// example has the flock program lock a file that the driver keeps open.
    fn acquire(&mut self) -> io::Result<bool> {
        let file = OpenOptions::new().append(true).create(true).open(&self.path)?;
        let status = Command::new("flock").args(["--nonblock", "0"]).stdin(file.try_clone()?).status()?;
        match status.code() {
            Some(0) => self.held = Some(file),
            Some(1) => {}
            _ => return Err(io::Error::new(ErrorKind::Other, format!("flock ended with {}", status))),
        }
        Ok(status.success())
    }

    fn release(&mut self) -> io::Result<bool> {
        self.held = None;
        Ok(true)
    }
}

fn main() {
    let path = std::env::args().nth(1).expect("the first argument is the path") + ".lock";
    let mut lock = Lock { path, held: None };
    // The first line of output is a JSON object that declares the lock's properties and any optional calls.
    // An empty object declares nothing. A lease might print {"lease_seconds": 30, "calls": ["held"]}.
    println!("{}", r#"{}"#);
    for line in io::stdin().lock().lines() {
        let answer = match line.expect("a call is text").as_str() {
            "acquire" => lock.acquire(),
            "release" => lock.release(),
            other => panic!("unknown call {}", other),
        };
        match answer {
            Ok(true) => println!("yes"),
            Ok(false) => println!("no"),
            Err(error) => println!("error {:?}", error),
        }
    }
}
