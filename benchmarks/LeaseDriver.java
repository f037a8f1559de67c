import static java.nio.file.StandardOpenOption.*;

import java.io.*;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Path;

/** Drives a sound lease. Its file has the holder's PID and the lease's end, and is changed only under a record lock. */
public class LeaseDriver {
    static final int SECONDS = 30;

    static boolean call(Path path, boolean acquires) throws IOException {
        try (var file = FileChannel.open(path, CREATE, READ, WRITE); var guard = file.lock()) {
            var lease = ByteBuffer.allocate(16);
            file.read(lease, 0);
            long pid = ProcessHandle.current().pid(), now = System.currentTimeMillis();
            if (acquires ? lease.getLong(8) > now : lease.getLong(0) != pid) return false;
            lease.clear().putLong(acquires ? pid : 0).putLong(acquires ? now + SECONDS * 1000 : 0).flip();
            file.write(lease, 0);
            return true;
        }
    }

    public static void main(String[] arguments) throws IOException {
        System.out.println("{\"lease_seconds\": " + SECONDS + "}");
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            System.out.println(call(Path.of(arguments[0]), line.equals("acquire")) ? "yes" : "no");
        }
    }
}
