-- Compare and set for one batch of transactions. Layout 3, under the prefix:
--   meta        hash: format, id (random, made with the data), head (the newest id in log)
--   space:NAME  hash: the entries of one space
--   order:NAME  sorted set: the names in a space whose own name starts with sorted_
--   due         sorted set: keys by the Unix time after which they are forgotten
--   watched     set: the spaces whose changes go to log
--   log         stream: a batch's changes, and the id of the batch before
--   turn        the writer that others wait for, briefly, so that none is starved
--   before      hash: see copies.lua
-- An entry that is absent travels as the empty string.
local prefix, id, position, writer, number, mode = unpack(ARGV, 1, 6)
local horizon, first_read = tonumber(ARGV[7]), 9
local first_write = first_read + 2 * tonumber(ARGV[8])
local meta, due, log, turn = prefix .. 'meta', prefix .. 'due', prefix .. 'log', prefix .. 'turn'
local LOG_SECONDS, LOG_PAGE, TURN_MS, MARK_SECONDS = 30, 100, 100, 3600

local state = redis.call('HMGET', meta, 'id', 'head')
if state[1] ~= id then
  return {'lost', {}, '', {}}
end
local head, now = state[2], tonumber(redis.call('TIME')[1])

local before = prefix .. 'before'
local in_snapshot = redis.call('EXISTS', before) == 1

local function place(key)
  local space, name = string.match(key, '^([^/]*)/?(.*)$')
  return prefix .. 'space:' .. space, name, space
end

local function get(key)
  local hash, name = place(key)
  return redis.call('HGET', hash, name) or ''
end

-- Returns whether anything changed, and the key's space.
local function set(key, value, keep_until)
  local hash, name, space = place(key)
  if in_snapshot and space ~= '_writer' then
    local was = (redis.call('ZSCORE', due, key) or '') .. ' ' .. get(key)
    redis.call('HSETNX', before, space .. '/' .. name, was)
  end
  if keep_until == '' then
    redis.call('ZREM', due, key)
  else
    redis.call('ZADD', due, keep_until, key)
  end
  if string.sub(space, 1, 7) == 'sorted_' then
    local order = prefix .. 'order:' .. space
    if value == '' then
      redis.call('ZREM', order, name)
    else
      redis.call('ZADD', order, 0, name)
    end
  end
  if value == '' then
    return redis.call('HDEL', hash, name) == 1, space
  end
  redis.call('HSET', hash, name, value)
  return true, space
end

local function answer(outcome, current)
  local entries = {}
  if position ~= head then
    for i, entry in ipairs(redis.call('XRANGE', log, '(' .. position, '+', 'COUNT', LOG_PAGE)) do
      entries[i] = {entry[1], entry[2][2], entry[2][4]}
    end
  end
  return {outcome, current or {}, head, entries}
end

local function forget(most)
  local past = '(' .. math.min(now, horizon)
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', past, 'LIMIT', 0, most)) do
    set(key, '', '')
  end
end

-- A writer's mark is twice the number of its last batch, plus one if that was applied.
local mark_key, applied = '_writer/' .. writer, 2 * tonumber(number) + 1
local mark = tonumber(get(mark_key)) or 0

if mode == 'resolve' then
  -- Say whether a batch whose reply was lost was applied. If it was not, it never will be.
  forget(1000)
  set(mark_key, string.format('%d', math.max(mark, applied - 1)), now + MARK_SECONDS)
  return answer(mark == applied and 'done' or 'stale')
end

local writing, holder = first_write <= #ARGV, redis.call('GET', turn)
if writing and mark >= applied - 1 then
  return answer('stale')
end
if writing and holder and holder ~= writer then
  return answer('wait')
end

local current = {}
for i = first_read, first_write - 1, 2 do
  local value = get(ARGV[i])
  if value ~= ARGV[i + 1] then
    current[#current + 1] = {ARGV[i], value}
  end
end
if #current > 0 then
  if writing and mode == 'insist' then
    redis.call('SET', turn, writer, 'PX', TURN_MS)
  end
  return answer('stale', current)
end

if writing then
  -- Valkey refuses a script for want of memory only before its first write, never half way.
  forget(100 + #ARGV - first_write)
  set(mark_key, string.format('%d', applied), now + MARK_SECONDS)
  local changes, watched = {}, {}
  for _, space in ipairs(redis.call('SMEMBERS', prefix .. 'watched')) do
    watched[space] = true
  end
  for i = first_write, #ARGV, 3 do
    local key, value = ARGV[i], ARGV[i + 1]
    local changed, space = set(key, value, ARGV[i + 2])
    if changed and watched[space] then
      changes[#changes + 1] = struct.pack('>I4I4', #key, #value) .. key .. value
    end
  end
  if #changes > 0 then
    local oldest = string.format('%d', (now - LOG_SECONDS) * 1000)
    head = redis.call(
      'XADD', log, 'MINID', '~', oldest, '*', 'after', head, 'changes', table.concat(changes))
    redis.call('HSET', meta, 'head', head)
  end
end
if holder == writer then
  redis.call('DEL', turn)
end
return answer('done')
