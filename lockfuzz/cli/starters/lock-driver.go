// This program is a lockfuzz driver, through which lockfuzz tests a lock written in Go.
// Replace the bodies of acquire and release with your own lock.
//
// lockfuzz starts the driver once for each worker, and passes a path in a fresh folder as its argument. lockfuzz then
// writes one call per line to standard input, and the driver answers each call with one line on standard output:
//
//     acquire   Answer "yes" once the lock is held, or "no" if it is busy. The call may also wait for the lock.
//     release   Answer "yes" once the lock is released.
//
// A call that fails answers "error" and a message. Standard output is only for these answers, so print anything else
// to os.Stderr. lockfuzz's docs/drivers.md describes the optional calls, such as "held" and "work".
package main

import (
	"bufio"
	"fmt"
	"os"
	"syscall"
)

var path = os.Args[1] + ".lock"
var held *os.File

// acquire returns true once the lock is held, or false if the lock is busy.
func acquire() (bool, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return false, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		file.Close()
		if err == syscall.EWOULDBLOCK {
			return false, nil
		}
		return false, err
	}
	held = file
	return true, nil
}

func release() (bool, error) {
	return true, held.Close()
}

func main() {
	calls := map[string]func() (bool, error){"acquire": acquire, "release": release}
// The first line of output is a JSON object that declares the lock's properties and any optional calls.
// An empty object declares nothing. A lease might print {"lease_seconds": 30, "calls": ["held"]}.
	fmt.Println("{}")
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if ok, err := calls[lines.Text()](); err != nil {
			fmt.Printf("error %q\n", err)
		} else if ok {
			fmt.Println("yes")
		} else {
			fmt.Println("no")
		}
	}
}
