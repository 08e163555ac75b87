-- Makes wrk post one chat request, and count every answer that lacks the app's text.
local threads = {}
wrong = 0

function setup(thread) table.insert(threads, thread) end

-- The arguments are the key, and a file with the body.
function init(args)
  prepared = wrk.format("POST", nil, {
    ["Host"] = wrk.headers["Host"], ["Accept"] = "application/json", ["User-Agent"] = "wrk",
    ["Content-Type"] = "application/json", ["Authorization"] = "Bearer " .. args[1],
  }, io.open(args[2]):read("*a"))
end

function request() return prepared end

function response(status, headers, body)
  if status ~= 200 or not body:find("France is Paris", 1, true) then wrong = wrong + 1 end
end

function done(summary)
  local e = summary.errors
  local faults = threads[1]:get("wrong") + e.connect + e.read + e.write + e.timeout
  print(string.format("answers %d wrong %d", summary.requests, faults))
end
