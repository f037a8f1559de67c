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
use std::os::unix::io::AsRawFd;

const LOCK_EX: i32 = 2;
const LOCK_NB: i32 = 4;

extern "C" {
    fn flock(descriptor: i32, operation: i32) -> i32;
}

struct Lock {
    path: String,
    held: Option<File>,
}

impl Lock {
    /// Returns true once the lock is held, or false if the lock is busy.
    fn acquire(&mut self) -> io::Result<bool> {
        let file = OpenOptions::new().append(true).create(true).open(&self.path)?;
        if unsafe { flock(file.as_raw_fd(), LOCK_EX | LOCK_NB) } != 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == ErrorKind::WouldBlock { Ok(false) } else { Err(error) };
        }
        self.held = Some(file);
        Ok(true)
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
